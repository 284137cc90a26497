"""The bulk decoder against protobuf's own parser."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from tpuprof_hooks._analysis.columns import ABSENT, decode
from tpuprof_hooks._wire.xplane_pb2 import XEvent, XStat
from tpuprof_hooks.errors import CaptureError

int64 = st.integers(-(2**63) + 1, 2**63 - 1)
values = st.one_of(
    st.tuples(st.just("int64_value"), int64),
    st.tuples(st.sampled_from(["uint64_value", "ref_value"]), st.integers(0, 2**63 - 1)),
    st.tuples(st.just("str_value"), st.text(max_size=200)),
    st.tuples(st.just("bytes_value"), st.binary(max_size=200)),
    st.tuples(st.just("double_value"), st.floats()),
)
stats = st.builds(
    lambda key, value: XStat(metadata_id=key, **dict([value])),
    st.sampled_from([0, 1, 2, 300]),
    values,
)
events = st.builds(
    XEvent, metadata_id=int64, offset_ps=int64, duration_ps=int64, stats=st.lists(stats, max_size=5)
)


def expected(stat):
    kind = stat.WhichOneof("value")
    value = getattr(stat, kind)
    if kind == "double_value":
        return int(value) if abs(value) < 2**62 else ABSENT
    return {
        "str_value": hash(value.encode()) if kind == "str_value" else 0,
        "bytes_value": ABSENT,
    }.get(kind, value)


@given(st.lists(events, max_size=8))
def test_it_reads_what_protobuf_wrote(events):
    wanted = {0: "zero", 1: "one", 300: "far"}
    columns = decode([event.SerializeToString() for event in events], wanted, hash)
    assert columns.metadata_id.tolist() == [event.metadata_id for event in events]
    assert columns.offset_ps.tolist() == [event.offset_ps for event in events]
    assert columns.duration_ps.tolist() == [event.duration_ps for event in events]
    for key, name in wanted.items():
        truth = [{s.metadata_id: expected(s) for s in e.stats}.get(key, ABSENT) for e in events]
        assert list(columns.stats.get(name, [ABSENT] * len(events))) == truth


@given(st.lists(st.binary(max_size=30), max_size=6))
def test_any_bytes_give_columns_or_a_capture_error(blobs):
    with contextlib.suppress(CaptureError):
        assert len(decode(blobs, {1: "one"}, len).offset_ps) == len(blobs)
