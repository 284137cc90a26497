"""Reads a thread's stack: what it is doing, and where in the user's own code."""

import enum
import functools
import gc
import inspect
import itertools
import linecache
import operator
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar, cast

from tpuprof_hooks._model.observations import Activity, Place
from tpuprof_hooks._util.signals import wait_until
from tpuprof_hooks.summary import Source

T = TypeVar("T")

_FRAMEWORKS = ("jax", "jaxlib", "tensorflow", "keras", "tf_keras", "optax", "tpuprof_hooks")
_PROGRESS_BARS = ("tqdm.", "rich.")
_THREAD_STARTERS = ("threading", "concurrent.futures.thread", "multiprocessing.pool")
_AWAITS = {"Thread.join": "thread", "Future.result": "thread", "Queue.get": "queue"}
_ABOUT_TO_WAIT_S = 0.05
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARY_FILE = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen |__autograph_generated_file")

# These match "module:function" of library frames.
_COMPILE = re.compile(r"jax\._src\.compiler:|tensorflow\..*:func_graph_from_py_func")
_INPUT = re.compile(
    r"keras\.src\.trainers\.data_adapters\.|keras\.src\.backend\.jax\.trainer:JAXEpochIterator\._[^_]"
    r"|(tf_)?keras\.src\.(engine\.data_adapter|utils\.data_utils)|torch\.utils\.data\.|grain\."
    r"|tensorflow\.python\.data\.ops\.\w+:.*(__next__|get_next|generator)"
    r"|tensorflow\.python\.(ops\.script_ops:|distribute\.input_lib:.*(__next__|get_next))"
    r"|tpuprof_hooks\._run\.loops:StepCounter\.next_item"
    r"|queue:Queue\.get|jax\._src\.api:device_put"
)
_SYNC = re.compile(
    r"jax\._src\.array:ArrayImpl\.(_value|__array__|__float__|__int__|__bool__|__format__)"
    r"|jax\._src\.\w+:(block_until_ready|device_get|effects_barrier)|jax\..*array_methods:_item"
    r"|tensorflow\.python\.framework\.ops:_EagerTensorBase\._numpy"
    r"|keras\.src\..*:(pythonify_logs|convert_to_numpy|.*\._flush_futures|.*get_metrics_result.*)"
)
_WAIT = re.compile(r"(threading|queue|concurrent\.futures\.\w+|multiprocessing\.\w+|selectors):")
# A framework's code that is not part of running a step.
_CHORE = re.compile(
    r"keras\.src\.(callbacks\.(?!callback_list|callback:|history|progbar)|saving)"
    r"|tf_keras\.src\.(saving|callbacks:(?!CallbackList|Callback\.|Progbar|History))"
    r"|tensorflow\.python\.(checkpoint|saved_model|training\.saver|summary)"
)
# Native code leaves no frame, so these go by the text of the calling line.
_SYNC_LINE = re.compile(r"block_until_ready|\b(np|numpy)\.(asarray|array|save\w*|isnan|isfinite)\(")
_NEXT_LINE = re.compile(r"\bnext\(")
_FOR_LINE = re.compile(r"\s*for\s.*\sin\s")
_LOADER_NAME = re.compile(
    r"__(next|getitem)__$|_*(load|fetch|read|get|next|make|sample|decode|generate|prepare)_?\w*?"
    r"(batch|example|image|sample|data)(es|s)?$"
)


class _Role(enum.Flag):
    USER = enum.auto()
    FRAMEWORK = enum.auto()
    COMPILE = enum.auto()
    INPUT = enum.auto()
    SYNC = enum.auto()
    WAIT = enum.auto()
    CHORE = enum.auto()


_PATTERNS = {
    _Role.COMPILE: _COMPILE,
    _Role.INPUT: _INPUT,
    _Role.SYNC: _SYNC,
    _Role.WAIT: _WAIT,
    _Role.CHORE: _CHORE,
}


def _without_collection(native: Callable[[], T]) -> T:
    """Call a function that runs no Python code, and that looks at other threads' frames.

    In Python 3.11, making a frame's object can start a collection, whose callbacks let the frame's
    thread run on. That deadlocks or crashes the process. These three calls run within one
    bytecode, so no other thread sees the collector switched off.
    """
    calls = (gc.disable, native, gc.enable if gc.isenabled() else gc.disable)
    result: Any
    _, result, _ = map(operator.call, calls)
    return cast(T, result)


def frames(frame: FrameType | None, deepest: int = 256) -> list[FrameType]:
    """From `frame` outwards. Never follow another thread's `f_back` in any other way."""
    links: Any = itertools.chain([frame], itertools.repeat("f_back", deepest - 1))
    outwards: Any = itertools.accumulate(links, getattr)
    return _without_collection(functools.partial(list, itertools.takewhile(bool, outwards)))


def stack_text(frame: FrameType) -> str:
    lines = [(f, f.f_lineno or f.f_code.co_firstlineno) for f in reversed(frames(frame, 60))]
    return "".join(traceback.StackSummary.extract(iter(lines)).format())


def other_threads() -> dict[int | None, FrameType]:
    """Every other thread's innermost frame."""
    threads: dict[Any, FrameType] = _without_collection(sys._current_frames)
    # Our own frame in its own local would be a cycle that holds every thread's locals.
    del threads[threading.get_ident()]
    return threads


def awaited_by(thread: int) -> str | None:
    """Whether another thread waits, or is about to, for a "thread" to end or for a "queue"."""

    def look() -> str | None:
        names = (frame.f_code.co_qualname for frame in frames(other_threads().get(thread), 4))
        return next(filter(None, map(_AWAITS.get, names)), None)

    return look() if wait_until(look, _ABOUT_TO_WAIT_S) else None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _source(frame: FrameType) -> Source:
    code = frame.f_code
    return Source(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)


class TrainingThread(NamedTuple):
    ident: int | None = None
    # Its outermost function, by which the arrays that it made are told from other threads'.
    root: CodeType | None = None
    cpu_clock: int | None = None


class StackReader:
    """Knows the user's code from libraries, and the training loop from what it calls."""

    def __init__(self, caller: FrameType | None) -> None:
        # The code that uses us is the user's, even when it is installed like a library.
        modules = (_module(frame).partition(".")[0] for frame in frames(caller))
        self._own_package = next((m for m in modules if m not in (*_FRAMEWORKS, "contextlib")), "")
        self.thread = TrainingThread()
        self._loop: frozenset[CodeType] = frozenset()
        self._role = functools.lru_cache(4096)(self._find_role)
        self._places: dict[tuple[tuple[int, int], ...], tuple[Place, list[CodeType]]] = {}

    def set_loop(self, frame: FrameType | None) -> None:
        """This thread trains. The user's functions on its stack are the loop and its callers."""
        ident, clock = threading.get_ident(), getattr(time, "pthread_getcpuclockid", None)
        codes = [f.f_code for f in frames(frame, 10_000) if _module(f) not in _THREAD_STARTERS]
        self.thread = TrainingThread(ident, codes[-1] if codes else None, clock and clock(ident))
        self._loop = frozenset(f.f_code for f in frames(frame) if self._is_user(f))
        self._places = {}

    def user_source(self, frame: FrameType | None) -> Source | None:
        return next((_source(f) for f in frames(frame) if self._is_user(f)), None)

    def reader_source(self, frame: FrameType) -> Source | None:
        """The iterator between the user's loop and `frame`, if there is one that may read ahead."""
        for outer in itertools.islice(frames(frame), 4):
            if _iterates(outer.f_code) and not _module(outer).startswith(_PROGRESS_BARS):
                return _source(outer)
        return None

    def source_of(self, function: Any) -> Source | None:
        """Where a function is defined, if it is the user's."""
        code = getattr(function, "gi_code", None) or getattr(function, "__code__", None)
        module = getattr(function, "__module__", None) or ""
        if isinstance(code, CodeType) and _Role.USER in self._role(code, module):
            return Source(code.co_filename, code.co_firstlineno, code.co_name)
        return None

    def place(self, frame: FrameType) -> Place:
        stack = []
        for outer in frames(frame):
            stack.append(outer)
            if outer.f_code in self._loop:
                break
        # A loop is seen at the same few points over and over. Keeping the code objects keeps
        # their ids from being reused.
        key = tuple([(id(f.f_code), f.f_lasti) for f in stack])
        known = self._places.get(key)
        if known is None:
            if len(self._places) >= 1024:
                self._places = {}
            known = self._places[key] = self._read(stack), [f.f_code for f in stack]
        return known[0]

    def _read(self, stack: list[FrameType]) -> Place:
        roles = [self._role(frame.f_code, _module(frame)) for frame in stack]
        depth = next((i for i, role in enumerate(roles) if _Role.USER in role), len(stack))
        user = stack[depth] if depth < len(stack) else None
        called = _Role(0)
        for role in roles[:depth]:
            called |= role
        chores = [f for f, role in zip(stack[:depth], roles, strict=False) if _Role.CHORE in role]
        # A decorator's inner function says nothing about what was called.
        named = chores or [f for f in stack[:depth] if "<locals>" not in f.f_code.co_qualname]
        callee = named[-1] if named else None
        activity: Activity = "user"
        if any(_Role.COMPILE in role for role in roles):
            activity = "compile"
        elif not chores and self._loads(stack, roles):
            activity = "input"
        elif _Role.SYNC in called or _SYNC_LINE.search(_text(stack[0])):
            activity = "sync"
        elif depth and not chores and _Role.FRAMEWORK in roles[depth - 1]:
            activity = "framework"
        return Place(
            activity,
            user and _source(user),
            callee and f"{_module(callee).partition('.')[0]}.{callee.f_code.co_qualname}",
            in_loop=user is not None and user.f_code in self._loop,
            waits_for_thread=_Role.WAIT in roles[0],
        )

    def _loads(self, stack: list[FrameType], roles: list[_Role]) -> bool:
        if any(_Role.INPUT in role for role in roles):
            return True
        for inner, outer, role in zip(stack, stack[1:], roles[1:], strict=False):
            code = inner.f_code
            iterates = _iterates(code)
            if outer.f_code in self._loop:
                fetches = _LOADER_NAME.match(code.co_name) or _FOR_LINE.match(_text(outer))
                return (iterates and code.co_name != "<genexpr>") or bool(fetches)
            if iterates and _Role.USER in role and _NEXT_LINE.search(_text(outer)):
                return True
        return False

    def _is_user(self, frame: FrameType) -> bool:
        return _Role.USER in self._role(frame.f_code, _module(frame))

    def _find_role(self, code: CodeType, module: str) -> _Role:
        package, file = module.partition(".")[0], code.co_filename
        installed = file.startswith(_STANDARD_LIBRARY) or _LIBRARY_FILE.search(file)
        own = package == self._own_package and "__autograph" not in file
        if package not in _FRAMEWORKS and (own or not installed):
            return _Role.USER
        role = _Role.FRAMEWORK if package in _FRAMEWORKS else _Role(0)
        for flag, pattern in _PATTERNS.items():
            if pattern.match(f"{module}:{code.co_qualname}"):
                role |= flag
        return role


def _iterates(code: CodeType) -> bool:
    return code.co_name == "__next__" or bool(code.co_flags & inspect.CO_GENERATOR)


def _text(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
