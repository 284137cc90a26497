"""The table of transitions, with no framework and no thread."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuprof_hooks._capture.states import ENDING, FINAL, RUNNING, Event, State, after


def life(*names):
    return functools.reduce(after, (Event[name] for name in names), State.WAITING).name


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("START STARTED END STOPPED", "RECORDED"),
        ("START STARTED CANCEL STOPPED", "DROPPED"),
        ("END", "DROPPED"),
        ("CANCEL START STARTED", "DROPPED"),
        # A window comes while a remote capture starts: the profiler still has to be stopped.
        ("START END", "DISCARDING"),
        ("START END STARTED", "DISCARDING"),
        ("START END STARTED STOPPED", "DROPPED"),
        ("START STARTED END END", "STOPPING"),
        ("START STARTED END CANCEL STOPPED", "DROPPED"),
        ("START STARTED END STOPPED CANCEL", "RECORDED"),
        ("START STARTED STOPPED", "RECORDING"),
    ],
)
def test_lives(events, state):
    assert life(*events.split()) == state


@given(st.lists(st.sampled_from(Event), max_size=12))
def test_the_profiler_is_taken_once_and_given_back_only_by_its_stop(events):
    state, taken = State.WAITING, 0
    for event in events:
        held, state = state in (*RUNNING, *ENDING), after(state, event)
        holds = state in (*RUNNING, *ENDING)
        taken += holds and not held
        assert event is Event.STOPPED or holds or not held
    assert taken <= 1
    assert after(after(state, Event.END), Event.STOPPED) in FINAL
