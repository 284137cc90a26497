"""What `iterate()` returns: the loader's own iterator in all but identity."""

import functools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self, SupportsIndex, TypeVar

from tpuprof_hooks._run.loops import Loop, StepCounter

T = TypeVar("T")

# Python looks these up on the class, where `__getattr__` does not reach.
_SPECIAL_METHODS = (
    *("__enter__", "__exit__", "__getitem__", "__contains__", "__reversed__"),
    *("__length_hint__", "__bool__", "__copy__", "__deepcopy__"),
)


def counted(loader: Iterable[T], counter: StepCounter, start: SupportsIndex | None) -> Iterator[T]:
    items = iter(loader)
    sized = next((each for each in (items, loader) if isinstance(each, Sized)), None)
    methods = tuple(name for name in _SPECIAL_METHODS if hasattr(type(items), name))
    iterator = _subclass(methods, sized is not None)()
    vars(iterator).update(_tpuprof=(counter, Loop(items, start)), _tpuprof_sized=sized)
    return iterator


@functools.cache
def _subclass(methods: tuple[str, ...], is_sized: bool) -> type["CountedIterator"]:
    def forwarded(name: str) -> Any:
        def method(self: CountedIterator, *arguments: Any) -> Any:
            result = getattr(items := self._tpuprof[1].items, name)(*arguments)
            return self if result is items else result

        return method

    members = {name: forwarded(name) for name in methods}
    if is_sized:
        members = {"__len__": lambda self: len(self._tpuprof_sized)} | members
    return type("CountedIterator", (CountedIterator,), members)


class CountedIterator:
    _tpuprof: tuple[StepCounter, Loop]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        counter, loop = self._tpuprof
        return counter.next_item(loop)

    def close(self) -> Any:
        """Ends the loop, as freeing the iterator does, and closes the loader's if it can be."""
        self.__del__()
        return getattr(self._tpuprof[1].items, "close", lambda: None)()

    def __del__(self) -> None:
        counter, loop = self._tpuprof
        counter.leave(loop)

    def __bool__(self) -> bool:
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This is what `isinstance` falls back on. Checkpoint libraries ask it."""
        return self._tpuprof[1].items.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tpuprof[1].items, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tpuprof[1].items, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy or a pickle is of the loader's iterator, and counts no steps."""
        return self._tpuprof[1].items.__reduce_ex__(protocol)
