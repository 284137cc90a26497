import pytest

from tpuprof_hooks import summarize

from support.spaces import Plane, new_space, saved


@pytest.mark.parametrize(
    ("recorded", "reported"),
    [
        ("MatMul", "MatMul"),
        ("_MklMatMul", "MatMul"),
        ("_MklNativeConv2D", "Conv2D"),
        ("_MklNativeFusedMatMul", "_FusedMatMul"),
        ("_MklNativeFusedBatchNormV3", "FusedBatchNormV3"),
        ("_FusedMatMul", "_FusedMatMul"),
    ],
)
def test_an_op_has_the_same_category_with_and_without_onednn(recorded, reported):
    space = new_space()
    Plane(space, "/host:CPU").add("pool", f"dense/op:{recorded}", 0, 1)
    assert [op.category for op in summarize(saved(space)).ops] == [reported]
