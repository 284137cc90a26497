"""A capture's life, as a table of transitions."""

import enum


class State(enum.Enum):
    # For its first step, or for the previous recording to stop.
    WAITING = enum.auto()
    STARTING = enum.auto()
    RECORDING = enum.auto()
    # The native profiler is being stopped. What it has will be saved, or thrown away.
    STOPPING = enum.auto()
    DISCARDING = enum.auto()
    RECORDED = enum.auto()
    DROPPED = enum.auto()


class Event(enum.Enum):
    START = enum.auto()
    STARTED = enum.auto()
    # Its last step, a limit, a scheduled window, another profiler, a signal or the end of training.
    END = enum.auto()
    # Its caller left, its first batch never came, or the native profiler failed.
    CANCEL = enum.auto()
    STOPPED = enum.auto()


TRANSITIONS = {
    (State.WAITING, Event.START): State.STARTING,
    (State.WAITING, Event.END): State.DROPPED,
    (State.WAITING, Event.CANCEL): State.DROPPED,
    (State.STARTING, Event.STARTED): State.RECORDING,
    (State.STARTING, Event.END): State.DISCARDING,
    (State.STARTING, Event.CANCEL): State.DISCARDING,
    (State.RECORDING, Event.END): State.STOPPING,
    (State.RECORDING, Event.CANCEL): State.DISCARDING,
    (State.STOPPING, Event.CANCEL): State.DISCARDING,
    (State.STOPPING, Event.STOPPED): State.RECORDED,
    (State.DISCARDING, Event.STOPPED): State.DROPPED,
}

# In these two groups of states a capture has the process's one native profiler.
RUNNING = (State.STARTING, State.RECORDING)
ENDING = (State.STOPPING, State.DISCARDING)
FINAL = (State.RECORDED, State.DROPPED)


def after(state: State, event: Event) -> State:
    """An event that is not in the table came too late to matter, and changes nothing."""
    return TRANSITIONS.get((state, event), state)
