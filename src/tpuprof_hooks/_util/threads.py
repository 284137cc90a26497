"""A thread that runs jobs in order."""

import queue
import threading
from collections.abc import Callable

from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import wait_until


class Background:
    """It starts with the profiler, since Python 3.12 starts no thread once it is exiting."""

    def __init__(self, name: str, console: Console, doing: str) -> None:
        self._doing = doing
        self._console = console
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_ended = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def wait(self, timeout_s: float) -> bool:
        """Wait for the jobs submitted so far, and say whether they are done."""
        if threading.current_thread() is self._thread:
            return False
        done: list[bool] = []
        self.submit(lambda: done.append(True))
        return wait_until(lambda: done or self._has_ended, timeout_s)

    def stop(self) -> None:
        """End the thread once its jobs are done."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(0.05)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            with self._console.guard(self._doing):
                job()
            del job
        self._has_ended = True
