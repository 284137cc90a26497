"""Checks a remote request, and turns it into a Plan."""

import time
from pathlib import Path

import grpc

from tpuprof_hooks._capture.plan import Plan, set_defaults
from tpuprof_hooks._options import parsing
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._options.schedule import Window
from tpuprof_hooks._server import contract
from tpuprof_hooks._util import units
from tpuprof_hooks._util.storage import Location
from tpuprof_hooks._wire.tpu_profiler_pb2 import ProfileRequest

DEFAULT_DURATION_MS = 1000
MOST_STEPS = 100_000
MOST_TOOLS = 64
LONGEST_DELAY_S = 60


class RefusedError(Exception):
    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT):
        super().__init__(message)
        self.code = code


def plan_for(request: ProfileRequest, options: Options) -> Plan:
    """Raises RefusedError. `request` is completed in place."""
    opts = request.opts
    request.session_id = _name("session_id", request.session_id or opts.session_id)
    request.host_name = _name("host_name", opts.override_hostname or request.host_name)
    request.tools[:] = list(dict.fromkeys([*request.tools, *sorted(request.tool_options)]))
    if len(request.tools) > MOST_TOOLS:
        raise RefusedError(f"{len(request.tools)} tools were named; the limit is {MOST_TOOLS}")
    set_defaults(request, options)
    opts.host_tracer_level = min(opts.host_tracer_level, 3)
    opts.device_tracer_level = min(opts.device_tracer_level, 3)
    opts.python_tracer_level = min(opts.python_tracer_level, 1)
    request.max_events = min(request.max_events, 2**62)
    plan = Plan("remote", request, root=_root(request, options.logdir))
    if (steps := _number(request, contract.STEPS)) is not None:
        first = _number(request, contract.FIRST_STEP)
        if not 1 <= steps <= MOST_STEPS or (first or 0) < 0:
            raise RefusedError(f"ask for 1 to {MOST_STEPS:,} steps, from step 0 or later")
        request.duration_ms = 0
        if first is None:
            plan.step_count = steps
        else:
            plan.window = Window(first, first + steps - 1)
    else:
        request.duration_ms = request.duration_ms or opts.duration_ms or DEFAULT_DURATION_MS
        if request.duration_ms > options.max_duration_secs * 1000:
            raise RefusedError(
                f"duration_ms={request.duration_ms} is over this job's limit of "
                f"{units.duration(options.max_duration_secs)} (max_duration_secs)"
            )
    if delay_s(request) > LONGEST_DELAY_S:
        raise RefusedError(f"start_timestamp_ns is more than {LONGEST_DELAY_S} s away")
    return plan


def delay_s(request: ProfileRequest) -> float:
    return max(request.opts.start_timestamp_ns - time.time_ns(), 0) / 1e9


def _name(field: str, value: str) -> str:
    try:
        return value and parsing.file_name(value)
    except ValueError as error:
        raise RefusedError(f"{field}={value[:80]!r}: {error}") from None


def _number(request: ProfileRequest, key: str) -> int | None:
    settings = request.opts.advanced_configuration
    if key not in settings:
        return None
    kind = settings[key].WhichOneof("value")
    try:
        return parsing.integer(getattr(settings[key], kind) if kind else None, least=-(2**62))
    except ValueError as error:
        raise RefusedError(f"{key}: {error}") from None


def _root(request: ProfileRequest, logdir: Location) -> Location:
    """The folder for the session, which is always inside the job's logdir.

    Stock clients name a folder on their own machine, and take the data from the reply. So a
    root outside is refused only when the server is asked to save there.
    """
    root = _inside(request.repository_root, logdir) if request.repository_root else logdir.profiles
    if root is None and any(tool.save_to_repo for tool in request.tool_options.values()):
        raise RefusedError(
            f"save_to_repo needs a repository_root inside the job's logdir, {logdir}",
            grpc.StatusCode.PERMISSION_DENIED,
        )
    root = root or logdir.profiles
    # A session's own folder could be a link that leads out.
    if request.session_id and not _inside(str(root / request.session_id), root):
        raise RefusedError("session_id leads out of the logdir", grpc.StatusCode.PERMISSION_DENIED)
    return root


def _inside(text: str, folder: Location) -> Location | None:
    if isinstance(folder.where, str):
        parts = text.removeprefix(folder.where).rstrip("/").split("/")
        plain = not parts[0] and "::" not in text and not {"..", ".", ""} & set(parts[1:])
        return Location(text.rstrip("/")) if text.startswith(folder.where) and plain else None
    try:
        path = Path(text).resolve()
    except (OSError, ValueError, RuntimeError):
        return None
    return Location(path) if path.is_relative_to(folder.where.resolve()) else None
