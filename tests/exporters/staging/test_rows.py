"""Which steps may be run on slices of their rows."""

import pytest

from device_runtime.bundle.manifest import Slot
from exporters import ir
from exporters.ir import BATCH, Graph
from exporters.staging.rows import RowSlices
from exporters.tracing.step import Trace


def across_rows(x):
    return ir.reshape(ir.reshape(x, (4, BATCH)) * ir.unsqueeze(ir.arange(4), 1), (BATCH, 4))


@pytest.mark.parametrize(
    ("is_exact", "losses"),
    [
        (True, lambda x, y: y),
        (True, lambda x, y: y / ir.total(ir.cast(x > 0, "float32"), [0, 1])),
        (True, lambda x, y: ir.reshape(ir.scan("softmax", ir.reshape(y, (2 * BATCH, 2)), 1), y.shape)),
        (False, lambda x, y: y - ir.mean(y, [0])),
        (False, lambda x, y: ir.reduce("max", y, [0])),
        (False, lambda x, y: ir.scan("softmax", y, 0)),
        (False, lambda x, y: ir.matmul(y, ir.transpose(y))),
        (False, lambda x, y: ir.take(y, BATCH - 1 - ir.arange(BATCH), 0)),
        (False, lambda x, y: y * ir.unsqueeze(ir.arange(BATCH), 1)),
        (False, lambda x, y: across_rows(y)),
        (False, lambda x, y: ir.reshape(y, [-1]) * ir.reshape(ir.transpose(x), [-1])),
    ],
)
def test_rows_are_parted_only_if_they_meet_in_sums_that_no_row_reads(is_exact, losses):
    x, weight = ir.placeholder("x", (BATCH, 4), "float32"), ir.placeholder("weight", (4, 4), "float32")
    each = losses(x, ir.matmul(x, weight))
    graph = Graph((x, weight), (ir.reshape(ir.mean(each, range(each.rank)), ()),))
    slots = [("feature", ("batch", 4)), ("weight", (4, 4)), ("loss", ())]
    *inputs, loss = (Slot(role=role, name=role, shape=shape, dtype="float32") for role, shape in slots)
    assert RowSlices(Trace(graph, tuple(inputs), (loss,))).is_exact == is_exact
