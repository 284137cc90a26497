"""What a front door gives of its run's report: `report` and `scalars()`."""

from tpuprof_hooks._model.run_report import RunReport
from tpuprof_hooks._report.run_text import scalars
from tpuprof_hooks._run.run import Run


class Reporting:
    _last_report = RunReport()

    def _current_run(self) -> Run | None:
        raise NotImplementedError

    @property
    def report(self) -> RunReport:
        """Where the run's time went: so far, or in all once it is over. Before, it is empty."""
        return run.report() if (run := self._current_run()) else self._last_report

    def scalars(self) -> dict[str, float]:
        """Goodput, the pace and the shares of time, as a flat dict of numbers.

        It is cheap enough for every step, since the figures are about a second old:

            wandb.log(profiler.scalars())
        """
        if run := self._current_run():
            return run.scalars()
        return scalars(self._last_report, self._last_report.last_step)
