"""Runs xprof's converters in a process of their own, so that a crash loses one tool only."""

import importlib
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from tpuprof_hooks._worker import lifetime

_TOOL_LIMIT_S = 240


class XprofBridge:
    def __init__(self, capture: Path, host: str, folder: Path, program: str | None) -> None:
        """`program` is the one for the memory viewer, as "jit_step(12)"."""
        self._capture = capture
        # xprof writes caches beside its input, and answers from any that it finds there.
        self._copy = folder / f"{host}.xplane.pb"
        self._program = program
        self._pool: ProcessPoolExecutor | None = None

    def convert(self, tool: str) -> bytes:
        """The tool's result, which is empty if the capture has nothing for it."""
        if tool == "memory_viewer" and not self._program:
            return b""
        if self._pool is None:
            self._copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(self._capture, self._copy)
            self._pool = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), lifetime.end_with, (os.getpid(),)
            )
        try:
            return self._pool.submit(_convert, str(self._copy), tool, self._program).result()
        except BrokenProcessPool:
            self.close()
            raise RuntimeError("xprof crashed or ran out of time") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
            self._pool = None


def _convert(path: str, tool: str, program: str | None) -> bytes:
    lifetime.limit_time(_TOOL_LIMIT_S)
    converter = importlib.import_module("xprof.convert.raw_to_tool_data")
    parameters: dict[str, Any] = {"use_saved_result": False}
    if tool == "memory_viewer":
        converter.xspace_to_tool_names([path])  # This writes out the programs that it reads.
        parameters["module_name"] = program
    data, _ = converter.xspace_to_tool_data([path], tool, parameters)
    if data is None:
        raise RuntimeError("xprof could not convert the capture")
    return data.encode() if isinstance(data, str) else bytes(data)


def is_empty(data: bytes) -> bool:
    """Whether a result has no figures: nothing at all, or tables without rows."""
    try:
        value = json.loads(data or b"null")
    except ValueError:
        return False
    tables = value if isinstance(value, list) else [value]
    return not any(_has_figures(table) for table in tables)


def _has_figures(table: Any) -> bool:
    if isinstance(table, dict) and "cols" in table:
        return bool(table.get("rows") or table.get("p"))
    if isinstance(table, dict) and "memoryProfilePerAllocator" in table:
        return bool(table["memoryProfilePerAllocator"])
    return bool(table)
