"""The temporary folder in which the job and its worker pass one capture back and forth."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tpuprof_hooks._model.observations import Observations
from tpuprof_hooks._util.records import from_plain, to_plain

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    files: tuple[str, ...]
    observations: Observations
    wants_reply: bool
    full_reply: bool


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Written by the job.
        self.task = folder / "task.json"
        self.request = folder / "request.pb"
        # Written by the worker, each one whole, and in this order.
        self.assembled = folder / "assembled.xplane.pb"
        self.summary = folder / "summary.json"
        self.reply = folder / "reply.pb"
        self.results = folder / "results"
        self.error = folder / "error.txt"


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def write_record(path: Path, record: Any, indent: int | None = None) -> None:
    write_whole(path, json.dumps(to_plain(record), indent=indent).encode())


def read_record(path: Path, kind: type[T]) -> T:
    return from_plain(kind, json.loads(path.read_bytes()))
