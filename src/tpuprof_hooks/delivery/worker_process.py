"""The job's end of the worker."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tpuprof_hooks.delivery.spool import Spool


class WorkerProcess:
    """A plain subprocess: multiprocessing would fork the job, or run its script again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, spool: Spool) -> str | None:
        """Have a spool processed, and return what went wrong, if anything did."""
        if self._process and self._process.poll() is not None:
            self.stop()
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(str(spool.folder)) + "\n")
            process.stdin.flush()
        if process.stdout.readline():
            return spool.error.read_text() if spool.error.exists() else None
        self.stop()
        if process.returncode < 0:
            return f"the worker was ended by signal {-process.returncode}"
        return f"the worker exited with status {process.returncode}"

    def kill(self) -> None:
        """From any thread."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def _start() -> "subprocess.Popen[str]":
    package_root = str(Path(__file__).parents[2])
    # Without the script's own folder, whose modules could shadow ones that only the worker uses.
    path = [entry for entry in map(str, sys.path[1:]) if entry] + [package_root]
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tpuprof_hooks.delivery.worker", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(path)},
        text=True,
        # A Ctrl-C in the terminal is for the job, which then wants its capture.
        process_group=0 if os.name == "posix" else None,
    )
