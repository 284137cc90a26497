"""Ways to make something fail."""

import contextlib
import errno
import importlib
import sys
import time

from tpuprof_hooks._capture.native import NativeProfilers

NO_SPACE = OSError(errno.ENOSPC, "No space left on device")


def throw(error):
    def action(*_, **__):
        raise error

    return action


def once(owner, name, replacement):
    """Replace a function for its next call. The replacement gets the original first."""
    original = getattr(owner, name)

    def first(*arguments, **keywords):
        setattr(owner, name, original)
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, first)


def slow_stop(seconds):
    once(NativeProfilers, "stop", lambda stop, self: time.sleep(seconds) or stop(self))


@contextlib.contextmanager
def moved(module_name, *gone, **changed):
    """A module as we see it after an upgrade. The framework's own references to it stay."""
    module = importlib.import_module(module_name)

    class Upgraded:
        def __getattr__(self, name):
            if name in gone:
                raise AttributeError(name)
            return changed[name] if name in changed else getattr(module, name)

        def __setattr__(self, name, value):
            setattr(module, name, value)

    sys.modules[module_name] = Upgraded()
    try:
        yield
    finally:
        sys.modules[module_name] = module
