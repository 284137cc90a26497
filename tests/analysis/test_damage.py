"""Damaged captures are explained or refused, and nothing in one can make the reader loop."""

import dataclasses
import json

import pytest

from tpuprof_hooks import CaptureError, observation_plane, summarize
from tpuprof_hooks.observations import Observations, StepMark
from tpuprof_hooks.wire.hlo_pb2 import HloProto

import fuzz
from support.spaces import START_NS, Plane, new_space, saved, tpu_space
from support.training import train


def test_random_damage():
    ours = train(6, steps=(1, 4)).captures[0].path.read_bytes()
    for data in (ours, tpu_space().SerializeToString()):
        assert {fuzz.outcome(data, seed) for seed in range(100)} == {"explained", "refused"}


def with_program(hlo):
    space = new_space()
    Plane(space, "/host:metadata").describe("jit_step(1)", **{"Hlo Proto": hlo})
    Plane(space, "/host:CPU").add("pool", "op", 0, 1, hlo_module="jit_step", program_id=1)
    return saved(space)


def test_cyclic_computations_and_stack_frames():
    hlo = HloProto()
    computation = hlo.hlo_module.computations.add(id=1)
    op = computation.instructions.add(name="op", opcode="fusion", called_computation_ids=[1] * 1000)
    op.metadata.stack_frame_id = 1
    index = hlo.hlo_module.stack_frame_index
    index.file_names.append("/lib/site-packages/a.py")
    index.function_names.append("f")
    index.file_locations.add(file_name_id=1, function_name_id=1)
    index.stack_frames.add(file_location_id=1, parent_frame_id=1)
    (found,) = summarize(with_program(hlo.SerializeToString())).ops
    assert (found.category, found.source) == ("fusion", None)


def test_a_program_that_does_not_parse_loses_only_its_own_details():
    (found,) = summarize(with_program(b"\xff" * 9)).ops
    assert (found.name, found.self_time_s, found.category) == ("op", 0.001, None)


def test_very_deep_nesting_of_ops():
    space, depth = new_space(), 20_000
    tpu = Plane(space, "/device:TPU:0")
    for level in range(depth):
        tpu.add("XLA Ops", "while", level, 2 * (depth - level))
    assert summarize(saved(space)).ops[0].self_time_s == pytest.approx(2 * depth / 1000)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"start_ns": "soon"}, "damaged"),
        ({"end_ns": 10**30}, "out of range"),
        ({"steps": (StepMark(0, 10**15, START_NS, START_NS + 9),)}, "damaged"),
    ],
)
def test_damaged_or_newer_observations(change, reason):
    space = tpu_space()
    seen = dataclasses.replace(Observations(START_NS, START_NS + 10**9), **change)
    space.MergeFromString(observation_plane.encode(seen))
    with pytest.raises(CaptureError, match=reason):
        summarize(saved(space))


def test_observations_nested_without_end():
    space = tpu_space()
    Plane(space, observation_plane.PLANE, observations="[" * 100_000 + json.dumps(None))
    with pytest.raises(CaptureError, match="damaged"):
        summarize(saved(space))
