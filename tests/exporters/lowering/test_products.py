"""Products that are large enough to change their form give the same numbers, in a loop and outside one."""

import numpy as np
import onnx
import pytest

from device_runtime.engines import ENGINES
from exporters import ir
from exporters.backends.onnx import emit, graphs_in
from exporters.ir import loops
from tests.support.compiling import run_graph


def inputs(**shapes):
    values = tuple(ir.placeholder(name, shape, "float32") for name, shape in shapes.items())
    sizes = ([5 if size == ir.BATCH else size for size in shape] for shape in shapes.values())
    return values, [np.random.default_rng(at).standard_normal(each, np.float32) / 8 for at, each in enumerate(sizes)]


def operators(graph):
    return [node.op_type for each in graphs_in(onnx.load_from_string(emit(graph, 8)).graph) for node in each.node]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("width", [4, 336])
def test_a_matrix_that_a_loop_repeats(engine, width):
    (steps, start, matrix), arrays = inputs(steps=(3, ir.BATCH, width), start=(ir.BATCH, width), matrix=(width, width))

    def step(state, slices):
        return [ir.elementwise("tanh", ir.matmul(state[0], matrix) + slices[0])], [state[0], state[0]]

    end, stacks = loops.loop(step, [start], [steps])
    graph, states = ir.Graph((steps, start, matrix), (*end, stacks[0] + stacks[1])), [arrays[1]]
    for each in arrays[0]:
        states.append(np.tanh(states[-1] @ arrays[2] + each))
    for given, expected in zip(run_graph(graph, engine, *arrays), (states[-1], 2 * np.stack(states[:-1])), strict=True):
        np.testing.assert_allclose(given, expected, atol=2e-5)
    assert operators(graph).count("Transpose") == (1 if width == 4 else 2)  # A wide matrix goes on the left.


def test_a_wide_layer_and_its_gradient():
    (x, weight, bias), arrays = inputs(x=(ir.BATCH, 32, 3), weight=(1024, 3), bias=(1024,))
    rows = ir.reshape(x, (-1, 3))
    scores = ir.matmul(rows, ir.transpose(weight)) + bias
    graph = ir.Graph((x, weight, bias), (weight + ir.matmul(ir.transpose(scores), rows),))
    flat = arrays[0].reshape(-1, 3)
    expected = arrays[1] + (flat @ arrays[1].T + arrays[2]).T @ flat
    np.testing.assert_allclose(run_graph(graph, "onnx", *arrays)[0], expected, atol=1e-5)
    assert operators(graph).count("Transpose") == 2 and operators(graph).count("Concat") >= 2
