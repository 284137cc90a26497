"""Starts and stops the gRPC server, and decides who may call it."""

import contextlib
import errno
import functools
import gc
import hmac
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from tpuprof_hooks._capture.scheduler import CaptureScheduler
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._server import contract, registry, standard
from tpuprof_hooks._server.relay import ANY_HOST, Relay, listen
from tpuprof_hooks._server.service import JobState, Service
from tpuprof_hooks._util.changes import Change, Kind
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import wait_until
from tpuprof_hooks._util.threads import start_thread
from tpuprof_hooks._wire.health_pb2 import HealthCheckRequest
from tpuprof_hooks._wire.job_pb2 import StatusRequest
from tpuprof_hooks._wire.reflection_pb2 import ServerReflectionRequest
from tpuprof_hooks._wire.tpu_profiler_pb2 import MonitorRequest, ProfileRequest, TerminateRequest

T = TypeVar("T")

MOST_CALLS = 16
MOST_REQUEST_BYTES = 1 << 20
_LAST_REPLY_S, _FREED_S = 2.0, 0.2
# More threads, and more file descriptors, than gRPC takes to start.
_ROOM = 32
_CONTINUOUS = ("StartContinuousProfiling", "StopContinuousProfiling", "GetSnapshot")


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. The standard pool's threads would hold up the interpreter's exit."""

    def __init__(self) -> None:
        super().__init__(1)
        self.running: set[object] = set()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            finally:
                self.running.discard(future)

        self.running.add(future)
        try:
            start_thread("rpc", run)
        except RuntimeError as error:  # The interpreter is exiting.
            self.running.discard(future)
            future.set_exception(error)
        return future


class Server:
    def __init__(
        self,
        options: Options,
        console: Console,
        scheduler: CaptureScheduler,
        state: Callable[[], JobState],
    ) -> None:
        self._options = options
        self._service = Service(options, scheduler, state)
        if options.tls_cert:  # A key that does not fit should show now, not at the first call.
            self._start()[1]()
        host, _, port = str(options.address).rpartition(":")
        fault = "is taken"
        try:
            listeners = listen(host, int(port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                fault = f"cannot be used ({error.strerror})"
            listeners = listen(host, 0)
        bound = listeners[0].getsockname()[1]
        self.address = f"{host}:{bound}"
        self._relay = Relay(listeners, self._start, console)
        if int(port) not in (0, bound):
            console.warn(f"port {port} {fault}, so the profiler listens on {self.address}.")
        self._entry = None
        with contextlib.suppress(OSError):
            self._entry = registry.register(f"{'localhost' if host in ANY_HOST else host}:{bound}")
        self.stop = Change(Kind.SERVER, self._stop).undo

    def _stop(self) -> None:
        self._relay.close()
        if self._entry:
            self._entry.unlink(missing_ok=True)

    def _start(self) -> tuple[int, Callable[[], None]]:
        _check_room()
        options, threads = self._options, _DaemonThreads()
        server = grpc.server(
            threads,
            self._handlers(self._service),
            options=[
                # Otherwise two jobs share a port without a word.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", MOST_REQUEST_BYTES),
            ],
            maximum_concurrent_rpcs=MOST_CALLS,
        )
        if options.tls_cert and options.tls_key:
            credentials = grpc.ssl_server_credentials(
                [(options.tls_key, options.tls_cert)],
                options.tls_client_ca,
                require_client_auth=options.tls_client_ca is not None,
            )
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()

        def stop() -> None:
            nonlocal server, threads
            running = threads.running
            wait_until(lambda: not running, _LAST_REPLY_S)
            server.stop(None).wait(_LAST_REPLY_S)
            # gRPC's core runs until its objects are freed, and a failed call leaves a cycle.
            left = weakref.ref(threads)
            del server, threads
            if not wait_until(lambda: left() is None, _FREED_S) and gc.isenabled():
                gc.collect()

        return port, stop

    def _handlers(self, service: Service) -> list[grpc.GenericRpcHandler]:
        def method(
            answer: Any, request: Any, kind: Any = grpc.unary_unary_rpc_method_handler
        ) -> Any:
            return kind(answer, request.FromString, _to_bytes)

        def profile(legacy: bool) -> Any:
            return method(
                self._guarded(functools.partial(service.profile, legacy=legacy)), ProfileRequest
            )

        monitor = method(self._guarded(service.monitor), MonitorRequest)
        services = {
            contract.TPU_PROFILER: {"Profile": profile(legacy=True), "Monitor": monitor},
            contract.PROFILER_SERVICE: {
                "Profile": profile(legacy=False),
                "Terminate": method(self._guarded(service.terminate), TerminateRequest),
                "Monitor": monitor,
                **dict.fromkeys(_CONTINUOUS, grpc.unary_unary_rpc_method_handler(_refuse)),
            },
            contract.JOB: {"Status": method(self._guarded(service.status), StatusRequest)},
        }
        extra = standard.StandardServices(list(services))
        # Check needs no token: Kubernetes probes cannot send one.
        services[standard.HEALTH] = {
            "Check": method(extra.check, HealthCheckRequest),
            "Watch": method(
                self._guarded(extra.watch), HealthCheckRequest, grpc.unary_stream_rpc_method_handler
            ),
        }
        services[standard.REFLECTION] = services[standard.OLD_REFLECTION] = {
            "ServerReflectionInfo": method(
                self._guarded(extra.reflect),
                ServerReflectionRequest,
                grpc.stream_stream_rpc_method_handler,
            )
        }
        return [grpc.method_handlers_generic_handler(*item) for item in services.items()]

    def _guarded(self, answer: Callable[[Any, grpc.ServicerContext], T]) -> Callable[..., T]:
        token = self._options.token

        def check_first(request: Any, context: grpc.ServicerContext) -> T:
            given = str(dict(context.invocation_metadata()).get("authorization", ""))
            if token and not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "this job needs its token")
            return answer(request, context)

        return check_first


def _refuse(_: bytes, context: grpc.ServicerContext) -> None:
    message = "tpuprof_hooks does not support continuous profiling. Call Profile instead"
    context.abort(grpc.StatusCode.UNIMPLEMENTED, message)


def _check_room() -> None:
    """Raise if the process is near its limits, where gRPC would abort it."""
    done = threading.Event()
    with contextlib.ExitStack() as stack:
        for _ in range(_ROOM):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            stack.callback(start_thread("trial", done.wait).join)
            stack.callback(done.set)


def _to_bytes(response: Any) -> bytes:
    return response if isinstance(response, bytes) else bytes(response.SerializeToString())
