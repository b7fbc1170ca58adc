import numpy as np
import pytest

from exporters import ir
from exporters.lowering import slices
from tests.support.compiling import run_graph


@pytest.mark.parametrize(
    ("starts", "pads"),
    [((4, 2, 0), 0), ((0, 2, 4), 0), ((2, 0), 1), ((0, 4), 2), ((1, 2), 2)],
    ids=["last first", "first first", "not all", "apart", "overlapping"],
)
def test_only_neighbouring_slices_are_joined(starts, pads):
    other = ir.placeholder("other", (ir.BATCH, 6, 3), "float32")
    parts = [ir.placeholder(f"part.{start}", (ir.BATCH, 3, 2), "float32") for start in starts]
    total = sum((ir.spread(ir.transpose(part), 1, start, 6) for part, start in zip(parts, starts, strict=True)), other)
    graph = ir.Graph((other, *parts), (total,))
    assert [node.op for node in slices.join(graph).nodes()].count("pad") == pads

    arrays = [np.random.default_rng(at).random((2, *x.shape[1:]), np.float32) for at, x in enumerate(graph.inputs)]
    expected = arrays[0].copy()
    for array, start in zip(arrays[1:], starts, strict=True):
        expected[:, start : start + 2] += array.swapaxes(1, 2)
    np.testing.assert_allclose(run_graph(graph, "onnx", *arrays)[0], expected, rtol=1e-6)
