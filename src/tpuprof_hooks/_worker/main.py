"""The process that analyses captures. It imports no framework, and contains crashes and peaks.

It reads the path of a spool on each line of its input, and answers each with a line.
"""

import contextlib
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from tpuprof_hooks._model import observation_plane
from tpuprof_hooks._util.console import describe
from tpuprof_hooks._wire.tpu_profiler_pb2 import ProfileRequest
from tpuprof_hooks._wire.xplane_pb2 import XSpace
from tpuprof_hooks._worker import lifetime
from tpuprof_hooks._worker.spool import Spool, Task, read_record, write_record, write_whole

# Low enough to leave the cores to training, and not so low that a busy job starves it.
_NICENESS = 10
_LIMIT_S = 900


def process(spool: Spool) -> None:
    # NumPy is imported here, after the priority is lowered.
    from tpuprof_hooks._analysis.assemble import assemble
    from tpuprof_hooks._analysis.explain import explain
    from tpuprof_hooks._analysis.profile import read_profile
    from tpuprof_hooks._worker.tools.runner import ToolRunner

    task = read_record(spool.task, Task)
    host = task.observations.host or "host"
    space, *others = [XSpace.FromString(Path(file).read_bytes()) for file in task.files] or [
        XSpace()
    ]
    assemble(space, others, host, bool(task.observations.steps))
    write_whole(spool.assembled, space.SerializeToString())
    space.MergeFromString(observation_plane.encode(task.observations))
    profile = read_profile(space)
    summary = explain(profile)
    write_record(spool.summary, summary)
    runner = ToolRunner(profile, ProfileRequest.FromString(spool.request.read_bytes()))
    if task.wants_reply:
        write_whole(spool.reply, runner.reply_fields(task.full_reply).SerializeToString())
    results = spool.folder / "unfinished"
    for left_over in (results, spool.results):
        shutil.rmtree(left_over, ignore_errors=True)
    results.mkdir()
    statuses = runner.run(spool.assembled, host, results)
    results.rename(spool.results)
    write_record(spool.summary, replace(summary, tools=statuses))


def main() -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.nice(_NICENESS)
    # xprof prints a lot, and its process must not keep our pipe open after we are gone.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    current: list[Spool] = []

    def clean_up() -> None:
        for spool in current:
            shutil.rmtree(spool.folder, ignore_errors=True)

    lifetime.end_with(int(sys.argv[1]), clean_up)
    for line in sys.stdin:
        current[:] = [spool := Spool(Path(json.loads(line)))]
        lifetime.limit_time(_LIMIT_S)
        try:
            process(spool)
        except Exception as error:
            spool.error.write_text(describe(error))
        lifetime.limit_time(0)
        current.clear()
        answers.write("done\n")


if __name__ == "__main__":
    main()
