"""Keeps a helper process from outliving the process that it works for."""

import os
import signal
import threading
import time
from collections.abc import Callable


def end_with(parent_pid: int, clean_up: Callable[[], None] | None = None) -> None:
    """Exit soon after the parent does, however it ends.

    A closed pipe cannot be the sign: the parent's forked data loaders hold it open.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        if clean_up:
            clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def limit_time(seconds: int) -> None:
    """Die after `seconds`, even inside native code. 0 lifts the limit."""
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
