"""The options of both front doors, checked once, at construction."""

import dataclasses
import difflib
import functools
import inspect
import ipaddress
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypedDict, TypeVar

from tpuprof_hooks._options import catalog, parsing
from tpuprof_hooks._options.schedule import Schedule, Window
from tpuprof_hooks._util.changes import Kind, undo_all
from tpuprof_hooks._util.portable import Portable
from tpuprof_hooks._util.storage import Location
from tpuprof_hooks.errors import OptionError
from tpuprof_hooks.summary import Capture

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

_PREFIX = "TPUPROF_"
DEFAULT_WINDOW_STEPS = 10

# The flags of `tpuprof run`, by option. They come after keywords, and before the environment.
FLAGS: dict[str, str] = {}

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    """An option that is not given is read from TPUPROF_<NAME>.

    Args:
        steps: A step, a (first, last) pair with both ends included, or a list of pairs.
        every_steps: Repeat the steps at this period. Alone, it captures ten after each period.
        steps_per_execution: How many steps one call runs, as in a scan. Keras has its own.
        on_slowdown: Capture ten steps when steps stay slow.
        slowdown_cooldown_secs: The least time between two captures of a slowdown. Default: 300.
        slowdown_max_captures: The most captures of slowdowns in a run. Default: 50.
        slowdown_max_bytes: The oldest captures of slowdowns are removed past this. Default: 2 GB.
        ranks: The processes that capture, such as [0] or "0-3". Default: all.
        host_tracer_level: The detail of the host's events, from 0 (off) to 3. Default: 2.
        device_tracer_level: The detail of the device's events, where it can be set. Default: 1.
        python_tracer_level: With 1, each Python call is recorded, which is slow. Default: 0.
        advanced_configuration: A dict for the native profiler, such as {"tpu_trace_mode": ...}.
        max_duration_secs: A recording ends after this long. Default: 300.
        max_recording_bytes: The most that a recording may add to peak memory. Default: 2 GB,
            or half of the free memory if that is less.
        items_per_step: The tokens or samples in one global step, for throughput.
        peak_flops: One device's peak FLOP/s, such as 989e12. Default: the capture's own
            figure, or else one from a table of devices.
        logdir: A folder or a URL such as gs://bucket/logs. Default: "logs".
        session_id: The name of the capture's folder.
        tools: Further results to write, such as "op_profile".
        tool_options: Each tool's options, such as {"op_profile": {"output_formats": "json"}}.
        max_events: The most events that the trace_viewer tool keeps. Default: all.
        include_dataset_ops: Keep tf.data's events in the trace_viewer tool.
        on_capture: A function that gets each finished Capture, on a thread of its own.
        tracer_provider, meter_provider: For OpenTelemetry. Default: the global ones.
        quiet: Print no summaries.
        close_timeout_secs: How long the end of training waits for captures. Default: 60.
        address: Where the gRPC server listens, or None for no server. Default: loopback.
        token: A secret that the server's callers must send.
        tls_cert, tls_key: The PEM files that turn TLS on for the server.
        tls_client_ca: The server's callers need a certificate from the authority in this file.
        allow_insecure: Let the server listen beyond loopback without TLS and a credential.
    """

    steps: SupportsIndex | str | Sequence[SupportsIndex | Sequence[SupportsIndex]] | None
    every_steps: SupportsIndex | None
    steps_per_execution: SupportsIndex
    on_slowdown: bool
    logdir: PathLike
    tools: str | Iterable[str]
    tool_options: Mapping[str, Mapping[str, Any]]
    max_events: SupportsIndex
    include_dataset_ops: bool
    session_id: str | None
    host_tracer_level: SupportsIndex
    device_tracer_level: SupportsIndex
    python_tracer_level: SupportsIndex
    advanced_configuration: Mapping[str, str | int | bool]
    address: str | int | None
    tracer_provider: "TracerProvider | None"
    meter_provider: "MeterProvider | None"
    ranks: SupportsIndex | str | Iterable[SupportsIndex] | None
    on_capture: Callable[[Capture], object] | None
    quiet: bool
    max_duration_secs: float
    max_recording_bytes: SupportsIndex | float | str | None
    items_per_step: SupportsIndex | float | str | None
    peak_flops: float | str | None
    close_timeout_secs: float
    slowdown_cooldown_secs: float
    slowdown_max_captures: SupportsIndex
    slowdown_max_bytes: SupportsIndex
    token: str | None
    tls_cert: PathLike | None
    tls_key: PathLike | None
    tls_client_ca: PathLike | None
    allow_insecure: bool


@dataclass(frozen=True)
class ToolOptions:
    output_formats: str = ""
    save_to_repo: bool = False


def _tool(name: Any) -> str:
    tool = catalog.known(name)
    if tool in catalog.XPROF_TOOLS and not catalog.has_xprof():
        raise ValueError(f"{tool} comes from xprof: {catalog.INSTALL_XPROF}")
    return tool


def _tools(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_tool, parsing.items(value))))


def _tool_options(value: Any) -> dict[str, ToolOptions]:
    known = [f.name for f in dataclasses.fields(ToolOptions)]
    found = {}
    for name, given in parsing.mapping(value).items():
        tool, settings = _tool(name), parsing.mapping(given)
        for key in settings.keys() - known:
            raise ValueError(f"a tool has no option {key!r}. {parsing.suggestion(str(key), known)}")
        formats = ",".join(map(str, parsing.items(settings.get("output_formats") or "")))
        catalog.formats(tool, formats)
        found[tool] = ToolOptions(formats, parsing.flag(settings.get("save_to_repo", False)))
    return found


def _token(value: Any) -> str:
    if not (isinstance(value, str) and value and value.isascii() and value.isprintable()):
        raise ValueError("give printable ASCII text")
    return value


def _option(read: Callable[[Any], Any], default: Any = None, *, secret: bool = False) -> Any:
    return field(repr=not secret, metadata={"read": read, "default": default})


def _up_to(most: int) -> Callable[[Any], int]:
    return functools.partial(parsing.integer, most=most)


_positive = functools.partial(parsing.integer, least=1)


@dataclass(frozen=True)
class Options:
    steps: tuple[Window, ...] | None = _option(parsing.windows)
    every_steps: int | None = _option(_positive)
    steps_per_execution: int = _option(_positive, 1)
    on_slowdown: bool = _option(parsing.flag, False)
    logdir: Location = _option(Location.writable_logdir, "logs")
    tools: tuple[str, ...] = _option(_tools, (catalog.XPLANE, catalog.SUMMARY))
    tool_options: Mapping[str, ToolOptions] = _option(_tool_options, {})
    max_events: int = _option(parsing.integer, 0)
    include_dataset_ops: bool = _option(parsing.flag, False)
    session_id: str | None = _option(parsing.file_name)
    host_tracer_level: int = _option(_up_to(3), 2)
    device_tracer_level: int = _option(_up_to(3), 1)
    python_tracer_level: int = _option(_up_to(1), 0)
    advanced_configuration: Mapping[str, Any] = _option(parsing.settings, {})
    address: str | None = _option(parsing.address, "127.0.0.1:0")
    tracer_provider: "TracerProvider | None" = _option(
        parsing.having("get_tracer", "a TracerProvider")
    )
    meter_provider: "MeterProvider | None" = _option(parsing.having("get_meter", "a MeterProvider"))
    ranks: frozenset[int] | None = _option(parsing.ranks)
    on_capture: Callable[[Capture], object] | None = _option(
        parsing.having("__call__", "a function")
    )
    quiet: bool = _option(parsing.flag, False)
    max_duration_secs: float = _option(parsing.seconds, 300)
    max_recording_bytes: int | None = _option(parsing.size)
    items_per_step: int | None = _option(parsing.count)
    peak_flops: float | None = _option(parsing.flop_rate)
    close_timeout_secs: float = _option(parsing.seconds, 60)
    slowdown_cooldown_secs: float = _option(parsing.seconds, 300)
    slowdown_max_captures: int = _option(_positive, 50)
    slowdown_max_bytes: int = _option(parsing.size, 2_000_000_000)
    token: str | None = _option(_token, secret=True)
    tls_cert: bytes | None = _option(parsing.file_content)
    tls_key: bytes | None = _option(parsing.file_content, secret=True)
    tls_client_ca: bytes | None = _option(parsing.file_content)
    allow_insecure: bool = _option(parsing.flag, False)

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a callback reports to the same providers and function."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        objects = ("tracer_provider", "meter_provider", "on_capture")
        return vars(self) | {name: Portable(name, getattr(self, name)) for name in objects}

    @property
    def schedule(self) -> Schedule:
        if self.steps is None and (period := self.every_steps):
            length = max(1, min(DEFAULT_WINDOW_STEPS, period // 2))
            return Schedule((Window(period, period + length - 1),), period)
        return Schedule(self.steps or (), self.every_steps)

    @property
    def picks_steps(self) -> bool:
        return self.steps is not None or self.every_steps is not None or self.on_slowdown


def resolve_unless_disabled(given: Mapping[str, Any]) -> Options | None:
    if parsing.is_disabled():
        undo_all(Kind.FORK_HANDLERS)  # The variable may have been set after our import.
        return None
    return resolve(given)


def with_options_doc(documented: T) -> T:
    """Add the options to a docstring, so that `help()` lists them."""
    documented.__doc__ = f"{inspect.getdoc(documented)}\n\n{inspect.getdoc(Keywords)}"
    return documented


def resolve(given: Mapping[str, Any]) -> Options:
    """Options from keywords, flags, the environment or else the defaults. Raises OptionError."""
    fields = {f.name: f for f in dataclasses.fields(Options)}
    _check_names(given, fields)
    values = {}
    typed: dict[str, Any] = {}
    for name, spec in fields.items():
        label, value = name, given.get(name)
        # For `address`, None is a choice: no server.
        if value is None and not (name == "address" and name in given):
            variable = _PREFIX + name.upper()
            text = parsing.unquoted(os.environ.get(variable, ""))
            label, value = (variable, text) if text else (name, spec.metadata["default"])
            if name in FLAGS:
                label, value = flag_of(name), FLAGS[name]
        typed[name], read = value, spec.metadata["read"]
        values[name] = (
            None if value is None else parsing.checked(label, value, read, shown=spec.repr)
        )
    options = Options(**values)  # type: ignore[arg-type]
    _check_period(options)
    _check_access(options)
    if options.tls_cert:
        _check_key(Path(typed["tls_cert"]).expanduser(), Path(typed["tls_key"]).expanduser())
    return options


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_names(given: Mapping[str, Any], known: Iterable[str]) -> None:
    for name in given.keys() - known:
        raise OptionError(f"{name} is not an option. {parsing.suggestion(name, known)}")
    names = [name.upper() for name in (*known, "disabled")]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        # Only a near miss is an error: Kubernetes sets TPUPROF_PORT for a service of that name.
        if name != variable and name not in names:
            for meant in difflib.get_close_matches(name.upper(), names, n=1, cutoff=0.78):
                raise OptionError(f"{variable} is not an option. Did you mean {_PREFIX}{meant}?")


def _check_period(options: Options) -> None:
    if options.steps and options.every_steps:
        span = Window(options.steps[0].first, options.steps[-1].last)
        if options.every_steps < (length := span.last - span.first + 1):
            raise OptionError(
                f"every_steps={options.every_steps}: {span} would overlap their own repeat. "
                f"Give {length} or more."
            )


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _check_access(options: Options) -> None:
    tls = options.tls_cert is not None
    if tls != (options.tls_key is not None) or (options.tls_client_ca and not tls):
        raise OptionError("TLS needs both tls_cert and tls_key. Give the one that is missing.")
    for name in ("tls_cert", "tls_key", "tls_client_ca"):
        if (content := getattr(options, name)) is not None and b"-----BEGIN" not in content:
            raise OptionError(f"{name} is not a PEM file. Convert it with openssl.")
    guarded = tls and (options.token or options.tls_client_ca)
    if options.address and not (is_loopback(options.address) or guarded or options.allow_insecure):
        raise OptionError(
            f"address={options.address!r} lets other machines profile this job. Give tls_cert and "
            "tls_key with a token or tls_client_ca; or, on a trusted network, allow_insecure=True."
        )


def _check_key(certificate: Path, key: Path) -> None:
    """Anything else that Python's TLS library refuses is left to gRPC, which has its own."""
    import ssl

    try:
        if certificate.is_file() and key.is_file():  # A pipe can be read only once.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise OptionError(
                f"tls_key={str(key)!r} does not belong to tls_cert={str(certificate)!r}. "
                "Give the key that the certificate was made for."
            ) from None
