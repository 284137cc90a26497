"""Takes one recording through analysis and into storage."""

import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tpuprof_hooks._capture.plan import Plan, Reply
from tpuprof_hooks._capture.recording import Recorded
from tpuprof_hooks._model import observation_plane
from tpuprof_hooks._model.observations import Observations, bare_summary, incomplete
from tpuprof_hooks._options import catalog
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._probes import identity
from tpuprof_hooks._publish import sessions
from tpuprof_hooks._util import units
from tpuprof_hooks._util.console import Console, describe
from tpuprof_hooks._util.storage import Location, temporary_folder
from tpuprof_hooks._worker.process import WorkerProcess
from tpuprof_hooks._worker.spool import Spool, Task, read_record, write_record
from tpuprof_hooks.summary import Capture, Summary, ToolStatus

# Analysis needs about five times a capture's size in memory, which the job may not have spare.
MOST_ANALYSED_BYTES = 1_000_000_000
MOST_REPLY_BYTES = 1_000_000_000
_NO_TIME = "the job could not wait for it"


@dataclass(frozen=True)
class Published:
    reply: Reply
    files: dict[Location, int]
    phases: dict[str, tuple[int, int]]
    outcome: str


class Publisher:
    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._console = console
        self.worker = WorkerProcess()
        # Set when the job cannot wait any longer: captures are then saved as they are.
        self.in_a_hurry = False

    def publish(self, recorded: Recorded) -> Published:
        plan, spool = recorded.plan, Spool(recorded.folder)
        root = plan.root or self._options.logdir.profiles
        seen = self._identified(recorded.observations, plan, root)
        began_ns = time.time_ns()
        summary, failure = self._analyse(recorded, seen, spool)
        analysed_ns = time.time_ns()
        results = self._gather(recorded, replace(seen, tools=summary.tools), summary, spool)
        kept = {name: path for name, path in results.items() if _is_kept(plan, name)}
        folder, saved = self._save(root / str(seen.session_id), str(seen.host), kept)
        files = {folder / f"{seen.host}.{name}": path.stat().st_size for name, path in kept.items()}
        capture = Capture(next(iter(files)).where, summary)
        phases = {
            "collect": (seen.end_ns, recorded.collected_ns),
            "analyze": (began_ns, analysed_ns),
            "write": (analysed_ns, time.time_ns()),
        }
        outcome = "unsaved" if not saved else "unanalysed" if failure else "ok"
        return Published(_reply(plan, capture, spool, results), files, phases, outcome)

    def _identified(self, seen: Observations, plan: Plan, root: Location) -> Observations:
        me = identity.current()
        host = plan.request.host_name or me.host
        try:
            session_id = sessions.choose(root, plan, me, host)
        except Exception:  # The storage is out of reach. Saving will say so.
            session_id = identity.fresh_name()
        ranks = None if plan.trigger == "remote" else self._options.ranks
        return replace(
            seen,
            session_id=session_id,
            host=host,
            rank=me.rank,
            process_count=me.process_count,
            ranks=None if ranks is None else tuple(sorted(ranks)),
        )

    def _analyse(
        self, recorded: Recorded, seen: Observations, spool: Spool
    ) -> tuple[Summary, str | None]:
        plan = recorded.plan
        size = sum(path.stat().st_size for path in recorded.files)
        failure: str | None = _NO_TIME
        if size > MOST_ANALYSED_BYTES:
            failure = (
                f"it is {units.size(size)}, and the limit is {units.size(MOST_ANALYSED_BYTES)}"
            )
        elif not self.in_a_hurry:
            files = tuple(map(str, recorded.files))
            try:
                write_record(
                    spool.task, Task(files, seen, plan.trigger == "remote", plan.full_reply)
                )
                spool.request.write_bytes(plan.request.SerializeToString())
                # A remote caller is waiting, and xprof's own process cannot be watched.
                can_wait = plan.trigger != "remote" and catalog.XPROF_TOOLS.keys().isdisjoint(
                    plan.request.tools
                )
                failure = self.worker.run(spool, can_wait)
                failure = _NO_TIME if failure and self.in_a_hurry else failure
            except (OSError, RuntimeError) as error:
                failure = describe(error)
        if failure is None:
            summary = read_record(spool.summary, Summary)
            for tool, status in summary.tools.items():
                if status.status == "failed" and plan.trigger != "remote":
                    self._console.warn_once(tool, f"the tool {tool} failed: {status.reason}")
            return summary, None
        tools = dict.fromkeys(plan.request.tools, ToolStatus("failed", failure))
        if spool.summary.exists():
            summary = read_record(spool.summary, Summary)
            message = f"a capture's tools did not finish: {failure}."
            made: tuple[str, ...] = (catalog.XPLANE, catalog.SUMMARY)
        else:
            message = f"a capture is saved but not analysed: {failure}."
            finding = incomplete(f"Not analysed: {failure}.", "Run `tpuprof summarize` on it.")
            summary = bare_summary(seen)
            summary = replace(summary, findings=(finding, *summary.findings))
            made = (catalog.XPLANE,)
        self._console.warn_once("analysis", message)
        tools |= {tool: ToolStatus("ok") for tool in made if tool in tools}
        return replace(summary, tools=tools), failure

    def _gather(
        self, recorded: Recorded, seen: Observations, summary: Summary, spool: Spool
    ) -> dict[str, Path]:
        """Every result by name, with the XSpace first."""
        xplane = spool.assembled
        if not xplane.exists() and recorded.files:
            xplane = recorded.files[0]
        try:
            _append(xplane, observation_plane.encode(seen))
            write_record(spool.summary, summary, indent=1)
        except OSError as error:  # The temporary disk is full, and the logdir may not be.
            message = f"a capture is saved without its summary: {describe(error)}."
            self._console.warn_once("analysis", message)
            return {catalog.XPLANE: xplane}
        others = sorted(spool.results.iterdir()) if spool.results.exists() else []
        return {catalog.XPLANE: xplane, catalog.SUMMARY_FILE: spool.summary} | {
            path.name: path for path in others
        }

    def _save(self, folder: Location, host: str, files: dict[str, Path]) -> tuple[Location, bool]:
        """Where the files went, and whether that is where they were meant to go."""
        try:
            for name, path in files.items():
                (folder / f"{host}.{name}").put(path)
        except Exception as error:
            logdir = Location(temporary_folder("tpuprof-unsaved-"))
            spare = logdir.profiles / folder.name
            Path(spare.where).mkdir(parents=True)
            for name, path in files.items():
                _link(path, Path(spare.where) / f"{host}.{name}")
            self._console.warn(f"could not write {folder} ({describe(error)}). It is in {spare}.")
            return spare, False
        return folder, True


def _append(path: Path, data: bytes) -> None:
    """All of it or nothing."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        os.truncate(path, size)
        raise


def _link(source: Path, target: Path) -> None:
    """A link needs no more space, and the failure may be a full disk."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def _goes_to_repo(plan: Plan, result: str) -> bool:
    options = plan.request.tool_options
    return any(
        options[tool].save_to_repo and result == catalog.result_name(tool, output_format)
        for tool in options
        for output_format in ("json", "proto")
    )


def _is_kept(plan: Plan, result: str) -> bool:
    always = result in (catalog.XPLANE, catalog.SUMMARY_FILE)
    return always or plan.trigger != "remote" or _goes_to_repo(plan, result)


def _reply(plan: Plan, capture: Capture, spool: Spool, results: dict[str, Path]) -> Reply:
    if plan.trigger != "remote":
        return Reply(capture, b"", {})
    sent = {name: path for name, path in results.items() if not _goes_to_repo(plan, name)}
    parts = [*sent.values(), *([spool.reply] if spool.reply.exists() else [])]
    if sum(path.stat().st_size for path in parts) > MOST_REPLY_BYTES:
        return Reply(capture, b"", None)
    fields = spool.reply.read_bytes() if spool.reply.exists() else b""
    return Reply(capture, fields, {name: path.read_bytes() for name, path in sent.items()})
