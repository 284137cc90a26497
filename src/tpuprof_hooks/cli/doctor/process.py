"""The doctor's end of the subprocess in which checks run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tpuprof_hooks._util.signals import wait_until
from tpuprof_hooks.cli.doctor import causes, environment
from tpuprof_hooks.cli.doctor.model import REPORT_IT, Verdict

# Files in the subprocess's folder. Frameworks print what they like, so no stream carries answers.
ANSWER, STARTED, _LOG = "answer.json", "started", "output.log"
_EXIT_S = 2.0
_POLL_S = 0.02


class CheckProcess:
    """Runs a copy of `script`, so that to the profiler its functions are a user's code."""

    def __init__(self, script: Path, parent: Path, framework: str, *, uses_devices: bool) -> None:
        self.uses_devices = uses_devices
        self._folder = folder = Path(tempfile.mkdtemp(dir=parent))
        (copy := folder / "doctor_job.py").write_bytes(script.read_bytes())
        with (folder / _LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, str(copy), str(folder), str(os.getpid()), framework],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                # An exporter's certificate may be given by a relative path.
                cwd=folder if uses_devices else None,
                env=environment.for_checks(folder, uses_devices=uses_devices),
                start_new_session=True,
            )

    @property
    def has_started(self) -> bool:
        """Whether it got as far as a check, which is after the devices came up."""
        return (self._folder / STARTED).exists()

    def ask(self, name: str, limit_s: float, start_s: float, deadline: float) -> Verdict:
        """The check has `limit_s`, after up to `start_s` for the subprocess to start."""
        assert self._process.stdin
        answer, began = self._folder / ANSWER, time.monotonic()
        answer.unlink(missing_ok=True)
        os.truncate(self._folder / _LOG, 0)
        with contextlib.suppress(OSError):  # It has died, which is found out below.
            self._process.stdin.write(f"{name}\n".encode())
        for awaited, seconds in ((self._folder / STARTED, start_s), (answer, limit_s)):
            due = time.monotonic() + seconds
            while not (awaited.exists() or answer.exists()) and self._process.poll() is None:
                if (now := time.monotonic()) >= min(due, deadline):
                    return self._timed_out(now - began, is_cut_short=deadline < due)
                time.sleep(_POLL_S)
        return Verdict(*json.loads(answer.read_bytes())) if answer.exists() else self._died()

    def stop(self, *, politely: bool = False) -> bool:
        """End it and all that it started, and say whether they are gone."""
        assert self._process.stdin
        try:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_S if politely else 0)
        finally:
            is_gone = wait_until(self._kill, _EXIT_S)
        return is_gone

    def _kill(self) -> bool:
        """The analysis worker has a process group of its own, but it stays in the session."""
        session = self._process.pid
        with contextlib.suppress(OSError):
            os.killpg(session, signal.SIGKILL)
        alive = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, ValueError):
                state, _, _, its_session = stat.read_bytes().rpartition(b")")[2].split()[:4]
                if int(its_session) == session and state != b"Z":
                    alive.append(pid := int(stat.parent.name))
                    os.kill(pid, signal.SIGKILL)
        return self._process.poll() is not None and not alive

    def _explain(self, problem: str, advice: str) -> Verdict:
        with (self._folder / _LOG).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 65536, 0))
            tail = log.read().decode(errors="replace")
        return causes.explain(causes.last_message(tail), problem, advice)

    def _timed_out(self, seconds: float, *, is_cut_short: bool) -> Verdict:
        problem = f"It did not finish in {seconds:.0f} s."
        advice = f"Run the doctor again on an idle machine. If it happens there too: {REPORT_IT}"
        if is_cut_short:
            problem = f"The doctor's time ran out {seconds:.0f} s into this check."
        elif not self.has_started:
            problem = f"The framework did not start in {seconds:.0f} s."
            advice = (
                "Check that no other process holds the devices. On a TPU slice of several "
                "hosts, run the doctor on all of them at once."
            )
        return self._explain(problem, advice)

    def _died(self) -> Verdict:
        status = self._process.returncode
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            return self._explain(f"Its process {how}.", "Check whether memory ran out.")
        advice = f"Check that the framework, its plugin and the driver match. If so: {REPORT_IT}"
        return self._explain(f"Its process {how}.", advice)
