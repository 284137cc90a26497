from hypothesis import given
from hypothesis import strategies as st

from tpuprof_hooks._options import parsing
from tpuprof_hooks._options.options import resolve
from tpuprof_hooks._options.schedule import Schedule

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5)), max_size=4).map(
    lambda drawn: [(first, first + length) for first, length in drawn]
)


@given(pairs, st.none() | st.integers(0, 20), st.integers(0, 300))
def test_the_next_window_is_the_first_that_has_not_ended(pairs, slack, step):
    windows = parsing.windows(pairs)
    period = (
        None if slack is None or not windows else windows[-1].last - windows[0].first + 1 + slack
    )
    shifts = range(0, 400, period) if period else [0]
    everything = sorted((first + s, last + s) for first, last in windows for s in shifts)
    expected = next((window for window in everything if window[1] >= step), None)
    assert Schedule(windows, period).next_window(step) == expected


@given(pairs)
def test_windows_cover_exactly_the_steps_asked_for(pairs):
    covered = [step for first, last in parsing.windows(pairs) for step in range(first, last + 1)]
    assert covered == sorted({step for first, last in pairs for step in range(first, last + 1)})


def test_a_period_alone_repeats_ten_steps_and_skips_the_start():
    schedule = resolve({"every_steps": 100}).schedule
    assert [schedule.next_window(step) for step in (0, 110)] == [(100, 109), (200, 209)]
