"""Clamps and their masks are fused into fewer passes, which must not move a limit by as much as one float."""

from functools import partial

import numpy as np
import pytest
import torch

from device_runtime.engines import ENGINES
from exporters import ir
from exporters.tracing.rules.tables import RULES
from tests.support.compiling import run_graph

LIMITS = [(0, 6), (-1, 1), (0, 1), (-0.3, 1e-3), (5, 5e30)]
CASES = [(name, limits) for limits in LIMITS for name in ("hardtanh", "hardtanh_backward")]
CASES += [(f"{name}{way}", ()) for name in ("hardswish", "hardsigmoid") for way in ("", "_backward")]


@pytest.mark.parametrize("engine", ENGINES)
def test_clamps_and_their_gradients_at_their_limits(engine):
    edges = np.array([*np.setdiff1d(LIMITS, [0]), -3, 3, 0.5, -1e35, 1e35], np.float32)
    near = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [0, 2e-38, -2e-38]]
    numbers = np.concatenate(near, dtype=np.float32)
    x, tensor = ir.placeholder("x", numbers.shape, "float32"), torch.from_numpy(numbers)
    outputs = [RULES[name](*[x * 0 + 2] * ("backward" in name), x, *limits) for name, limits in CASES]
    for (name, limits), given in zip(CASES, run_graph(ir.Graph((x,), tuple(outputs)), engine, numbers), strict=True):
        expected = getattr(torch.ops.aten, name)(*[tensor * 0 + 2] * ("backward" in name), tensor, *limits)
        np.testing.assert_allclose(given, expected, rtol=1e-6, atol=0 if limits else 1e-6, err_msg=f"{name} {limits}")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_missing_value_fails_every_comparison(engine):
    def tests(x, both, size):
        return x > 0, x <= 1, both(x > 0, x < 6), size(x - 1) < 3

    numbers, x = np.array([np.nan, -4, 0.5, 2, np.inf], np.float32), ir.placeholder("x", (ir.BATCH,), "float32")
    ours = tests(x, partial(ir.elementwise, "and"), partial(ir.elementwise, "abs"))
    graph = ir.Graph((x,), tuple(ir.where(test, x, 7) + test for test in ours))
    for given, test in zip(run_graph(graph, engine, numbers), tests(numbers, np.logical_and, abs), strict=True):
        np.testing.assert_array_equal(given, np.where(test, numbers, 7) + test)
