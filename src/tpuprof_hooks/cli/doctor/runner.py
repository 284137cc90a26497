"""Runs the checks one after another, within one budget of time."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tpuprof_hooks.cli.doctor.environment import shareable
from tpuprof_hooks.cli.doctor.model import Check, Result, Verdict, failed, skipped
from tpuprof_hooks.cli.doctor.process import CheckProcess

# The rest of a minute and a half is for our own start, and for ending the last subprocess.
BUDGET_S = 82.0
_START_S = 45.0


class Runner:
    """Starting TensorFlow or a TPU for every check would use the budget up. So a subprocess goes
    on to the next check until one fails. There is never more than one.
    """

    def __init__(self, script: Path, framework: str = "", budget_s: float = BUDGET_S) -> None:
        self._script, self._framework = script, framework
        self._deadline = time.monotonic() + budget_s
        self._process: CheckProcess | None = None
        # The answer to every further check of the devices, once they cannot be had.
        self._no_devices: Verdict | None = None

    def run(self, checks: Sequence[Check], show: Callable[[Result], None]) -> list[Result]:
        results = []
        with tempfile.TemporaryDirectory(
            prefix="tpuprof-doctor-", ignore_cleanup_errors=True
        ) as folder:
            try:
                for check in checks:
                    status, detail = self._run(check, Path(folder))
                    results.append(Result(check.name, status, shareable(detail, os.environ)))
                    show(results[-1])
                self._stop(politely=True)
            finally:
                self._stop()
        return results

    def _run(self, check: Check, folder: Path) -> Verdict:
        if self._process and self._process.uses_devices != check.uses_devices:
            self._stop(politely=True)
        if check.uses_devices and self._no_devices:
            return self._no_devices
        if time.monotonic() >= self._deadline:
            advice = "Fix the failures above, or run the doctor again on an idle machine."
            return failed("Not run: the doctor's time was used up.", advice)
        process = self._process = self._process or CheckProcess(
            self._script, folder, self._framework, uses_devices=check.uses_devices
        )
        verdict = process.ask(check.name, check.limit_s, _START_S, self._deadline)
        if verdict.status == "failed":
            if check.uses_devices and not process.has_started:
                self._no_devices = skipped("Not run: the framework did not start.")
            self._stop()
        return verdict

    def _stop(self, *, politely: bool = False) -> None:
        if self._process and not self._process.stop(politely=politely):
            problem = "Not run: an earlier check's process cannot be killed."
            self._no_devices = failed(problem, "The device's driver may be stuck: see dmesg.")
        self._process = None
