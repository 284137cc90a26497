"""What `iterate()` returns: the loader's own iterator in all but identity."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, SupportsIndex, TypeVar, cast

from tpuprof_hooks._run.loops import Loop, StepCounter
from tpuprof_hooks._util.signals import suppress_failure

T = TypeVar("T")

# Python looks these up on the class, where `__getattribute__` does not reach.
_SPECIAL_METHODS = (
    *("__enter__", "__exit__", "__getitem__", "__contains__", "__reversed__"),
    *("__length_hint__", "__bool__", "__copy__"),
)
_OWN_NAMES = frozenset(("__next__", "__iter__", "__len__", "close", *_SPECIAL_METHODS))

_own = object.__getattribute__


def counted(loader: Iterable[T], counter: StepCounter, start: SupportsIndex | None) -> Iterator[T]:
    items = iter(loader)
    sized: Any = next((each for each in (items, loader) if isinstance(each, Sized)), None)
    if type(sized) in (list, tuple):
        sized = range(len(sized))  # Their own iterators let go of the batches at the end.
    iterator: Any = object.__new__(_class_for(cast(Any, type(items)), sized is not None))
    object.__setattr__(iterator, "_loop", Loop(counter, items, start, sized))
    return cast(Iterator[T], iterator)


@functools.lru_cache(64)
def _class_for(kind: type, is_sized: bool) -> type:
    """A subclass of `kind` where there can be one, since checkpoint libraries go by the class."""

    def forwarded(name: str) -> Any:
        def method(self: CountedIterator, *arguments: Any) -> Any:
            result = getattr(items := _own(self, "_loop").items, name)(*arguments)
            return self if result is items else result

        return method

    members = {name: forwarded(name) for name in _SPECIAL_METHODS if hasattr(kind, name)}
    members |= {"__len__": _length} if is_sized else {}
    with suppress_failure():
        subclass = type(kind)(kind.__name__, (CountedIterator, kind), members)
        object.__setattr__(object.__new__(subclass), "_loop", None)  # A built-in type refuses.
        return subclass
    return type("CountedIterator", (CountedIterator,), members)


def _length(self: "CountedIterator") -> int:
    with suppress_failure():
        return len(_own(self, "_loop").sized)
    raise TypeError("the loader has no length")  # `list` and tqdm pass over this kind of error.


class CountedIterator:
    def __next__(self) -> Any:
        loop = _own(self, "_loop")
        return loop.counter.next_item(loop)

    def __iter__(self) -> Any:
        """Some iterators start again here. Before the first item, that has just been done."""
        loop = _own(self, "_loop")
        if not (loop.has_begun and isinstance(loop.items, Iterable)):
            return self
        return (
            self
            if (again := iter(loop.items)) is loop.items
            else counted(again, loop.counter, None)
        )

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        """Ends the loop, and closes the loader's iterator if it can be closed."""
        loop = _own(self, "_loop")
        loop.counter.leave(loop)
        return getattr(loop.items, "close", lambda: None)(*arguments, **keywords)

    # At exit, this module's names may be gone before the iterator is.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and (loop := _own(self, "_loop")):
            loop.counter.drop(loop, sys._getframe().f_back)

    def __bool__(self) -> bool:
        return True

    def __getattribute__(self, name: str) -> Any:
        """So a copy or a pickle is of the loader's iterator, and counts no steps."""
        return _own(self, name) if name in _OWN_NAMES else getattr(_own(self, "_loop").items, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_own(self, "_loop").items, name, value)
