"""What a check is, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal["ok", "failed", "skipped"]

REPORT_IT = "Report this as a bug, with the doctor's whole output."


class Verdict(NamedTuple):
    status: Status
    detail: str


@dataclass(frozen=True)
class Check:
    name: str
    # It is called in a subprocess.
    run: Callable[[], Verdict]
    limit_s: float = 20.0
    # A check gets either the devices or the OTEL_* variables, never both.
    uses_devices: bool = True


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str


def ok(detail: str) -> Verdict:
    return Verdict("ok", detail)


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", reason)


def failed(problem: str, advice: str = REPORT_IT) -> Verdict:
    return Verdict("failed", f"{problem} {advice}")
