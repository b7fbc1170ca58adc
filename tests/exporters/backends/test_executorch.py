"""What only the ExecuTorch back end does. The tests of layers and objectives run on it too."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from device_runtime.engines.executorch import load
from exporters import ir
from exporters.backends.executorch import emit
from exporters.backends.executorch.program import Instruction, plan_memory
from exporters.ir import spatial
from exporters.lowering import convolutions as lowering
from tests.support.compiling import assert_trains_as_pytorch, run_graph
from tests.support.compiling import normal as random_input


@contextmanager
def channels_last():
    """Images as small as those of a test would otherwise have the batch last."""
    with patch.object(lowering, "batch_last_test", lambda *_: lambda node: False):
        yield


def batch(name, *shape, dtype="float32"):
    return ir.placeholder(name, (ir.BATCH, *shape), dtype)


def normal(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape, np.float32)


def window(size, kernel, stride=1, padding=0, dilation=1):
    count = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return spatial.Window(size, kernel, stride, padding, dilation, count)


@st.composite
def convolutions(draw):
    """Most are wide enough to have their channels last. Gives the windows, the groups, and the shape of the weight."""
    windows = []
    for _ in range(draw(st.integers(1, 2))):
        kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
        size = dilation * (kernel - 1) + draw(st.integers(1, 14))
        windows.append(window(size, kernel, stride, draw(st.integers(0, 2)), dilation))
    outputs, inputs, groups = draw(st.sampled_from([(32, 33, 1), (34, 32, 1), (34, 1, 1), (5, 1, 5), (8, 3, 2)]))
    return tuple(windows), groups, (outputs, inputs, *spatial.kernels(windows))


def convolve(x, weight, windows, groups):
    geometry = ([getattr(each, name) for each in windows] for name in ("stride", "padding", "dilation"))
    return getattr(functional, f"conv{len(windows)}d")(x, weight, None, *geometry, groups)


@pytest.mark.slow
@settings(max_examples=40)
@given(convolutions(), st.integers(1, 8))
@channels_last()
def test_wide_convolutions_and_their_gradients(convolution, rows):
    windows, groups, shape = convolution
    x, weight = batch("x", shape[1] * groups, *spatial.sizes(windows)), ir.placeholder("w", shape, "float32")
    grad = batch("g", shape[0], *spatial.counts(windows))
    results = (
        spatial.conv(x, weight, windows, groups),
        spatial.conv_input_grad(grad, weight, windows, groups),
        spatial.conv_weight_grad(grad, x, windows, groups),
    )
    arrays = normal(rows, *x.shape[1:]), normal(*shape), normal(rows, *grad.shape[1:])
    *leaves, upstream = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    y = convolve(*leaves, windows, groups)
    answers = run_graph(ir.Graph((x, weight, grad), results), "executorch", *arrays)
    for answer, expected in zip(answers, (y.detach(), *torch.autograd.grad(y, leaves, upstream)), strict=True):
        np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=25)
@given(convolutions(), st.integers(1, 8))
def test_convolutions_with_stored_weights(convolution, rows):
    windows, groups, shape = convolution
    x, weight, bias = batch("x", shape[1] * groups, *spatial.sizes(windows)), normal(*shape), normal(shape[0])
    y = spatial.conv(x, ir.constant(weight), windows, groups) + ir.along(ir.constant(bias), 1, x.rank)
    array = normal(rows, *x.shape[1:])
    (answer,) = run_graph(ir.Graph((x,), (ir.elementwise("relu", y),)), "executorch", array)
    expected = convolve(torch.tensor(array), torch.tensor(weight), windows, groups).numpy()
    expected += bias.reshape(-1, *[1] * len(windows))
    np.testing.assert_allclose(answer, np.maximum(expected, 0), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@channels_last()
def test_pools_and_flattening_between_wide_layers():
    first = nn.Conv2d(2, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.AvgPool2d(2, 1)
    third = nn.Conv2d(32, 40, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(160, 3)
    assert_trains_as_pytorch(nn.Sequential(*first, *second, *third), random_input(2, 12, 11), engines=["executorch"])


@pytest.mark.parametrize("use", ["rows", "columns", "twice", "table"])
def test_int8_weights_stay_int8(use):
    levels = np.random.default_rng(0).integers(-127, 128, (256, 256), np.int8)
    scale = np.abs(normal(256, 1)) / 1000
    scale = scale.T if use == "columns" else scale
    weight, exact, x, array = ir.quantized(levels, scale), levels * scale, batch("x", 256), normal(3, 256)
    if use == "table":
        x, array = batch("x", 2, dtype="int64"), np.array([[0, 255], [7, 7]])
        y, expected = ir.take(weight, x, 0), exact[array]
    elif use == "twice":
        y, expected = ir.matmul(ir.matmul(x, weight), weight), array @ exact @ exact
    else:
        y = ir.matmul(x, weight if use == "columns" else ir.transpose(weight)) + ir.constant(array[0])
        expected = array @ (exact if use == "columns" else exact.T) + array[0]
    program = emit(ir.Graph((x,), (y,)), 8)
    assert len(program) < 1.15 * levels.size
    np.testing.assert_allclose(load(program).run([array])[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [3, 32])
def test_a_program_does_not_grow_with_the_image(channels):
    def size(side):
        windows, x = (window(side, 3, padding=1),) * 2, batch("x", channels, side, side)
        weight = ir.placeholder("w", (channels, channels, 3, 3), "float32")
        y = spatial.conv(x, weight, windows, 1)
        pooled = spatial.max_pool(spatial.conv_input_grad(y, weight, windows, 1), (window(side, 2, 2),) * 2)
        return len(emit(ir.Graph((x, weight), (pooled, spatial.conv_weight_grad(y, x, windows, 1))), 8))

    assert size(512) < 1.02 * size(128) < 100_000


def test_a_choice_ignores_what_it_does_not_choose():
    x, a, b = (batch(name, 5) for name in "xab")
    inside = ir.elementwise("and", x > -1, x <= 2)
    outputs = (
        ir.where(inside, a, b),
        ir.where(a < b, x, -math.inf),
        ir.where(x >= 0, 0, b),
        ir.cast(inside, "float32"),
    )
    xs = np.float32([[-math.inf, -1, 1e-30, 2, math.inf]])
    ones, others = np.float32([[math.nan, math.inf, 3, -math.inf, 1]]), np.float32([[1, -2, math.nan, math.inf, 0]])
    chosen = (xs > -1) & (xs <= 2)
    expected = np.where(chosen, ones, others), np.where(ones < others, xs, -math.inf), np.where(xs >= 0, 0, others)
    answers = run_graph(ir.Graph((x, a, b), outputs), "executorch", xs, ones, others)
    np.testing.assert_array_equal(answers, [*expected, chosen])


@pytest.mark.parametrize("shapes", [((4, 1), (4, 5)), ((4, 5), (1, 5)), ((1, 5), (4, 1)), ((1, 1), (4, 5))])
def test_a_choice_broadcasts(shapes):
    x, a = batch("x", *shapes[0]), batch("a", *shapes[1])
    xs, ones = normal(3, *shapes[0]), normal(3, *shapes[1])
    answers = run_graph(ir.Graph((x, a), (ir.where(x > 0, a, 2), ir.where(x < a, 0, a))), "executorch", xs, ones)
    np.testing.assert_array_equal(answers, [np.where(xs > 0, ones, 2), np.where(xs < ones, 0, ones)])


@pytest.mark.parametrize(
    ("ops", "numbers"),
    [
        ("abs ceil erf exp floor log neg relu round sigmoid sqrt tanh", [0, 1e-30, -1e-30, 0.5, -2.5, -80, 100, 1e37]),
        ("cos sin", [0, 1e-30, -2.5, 1e4]),
        ("exp log sigmoid tanh", [math.inf, -math.inf, -3.4e38, -1e30, -1e9]),
        ("log", [math.nan, 3.4e38]),
    ],
)
def test_functions_over_their_range(ops, numbers):
    x, array = batch("x", len(numbers)), np.float32([numbers])
    answers = run_graph(ir.Graph((x,), tuple(ir.elementwise(op, x) for op in ops.split())), "executorch", array)
    for op, answer in zip(ops.split(), answers, strict=True):
        np.testing.assert_allclose(answer, getattr(torch, op)(torch.tensor(array)), rtol=1e-5, atol=1e-6, err_msg=op)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_masked_scores(op):
    x, array = batch("x", 3), np.float32([[1, mask, 2] for mask in (-1e4, -1e9, -1e20, -3.4e38, -math.inf)])
    (answer,) = run_graph(ir.Graph((x,), (ir.scan(op, x, 1),)), "executorch", array)
    np.testing.assert_allclose(answer, getattr(torch, op)(torch.tensor(array), 1), rtol=1e-5)


def test_one_tensor_as_both_arguments_and_the_batch_on_two_axes():
    x, array = batch("x", 3), normal(5, 3)
    gram = ir.matmul(x, ir.transpose(x))
    outputs = gram, ir.total(ir.scan("softmax", gram, 0) * gram, [1]), ir.concat([x, x], 1), ir.concat([x] * 7, 0)
    products = array @ array.T
    weighted = (torch.tensor(products).softmax(0).numpy() * products).sum(1, keepdims=True)
    expected = products, weighted, np.tile(array, 2), np.tile(array, (7, 1))
    for answer, wanted in zip(run_graph(ir.Graph((x,), outputs), "executorch", array), expected, strict=True):
        np.testing.assert_allclose(answer, wanted, rtol=1e-5, atol=1e-5)


def test_a_step_that_diverges_shows_it():
    x, weight = batch("x", 4), ir.placeholder("w", (4, 32), "float32")
    y = ir.elementwise("relu", ir.matmul(x, weight))
    outputs = (y, ir.elementwise("relu", x), ir.total(x, [0, 1]))
    answers = run_graph(
        ir.Graph((x, weight), outputs), "executorch", np.full((2, 4), np.nan, np.float32), normal(4, 32)
    )
    assert all(np.isnan(answer).all() for answer in answers)


def test_outputs_may_be_inputs_constants_and_each_other_and_outlive_the_next_run():
    x = batch("x", 2, 3)
    session = load(emit(ir.Graph((x,), (x, ir.reshape(x, (-1, 6)), ir.constant([1, 2]), -x, ir.reshape(-x, [-1]))), 8))
    arrays = [normal(rows, 2, 3) for rows in (8, 1, 5)]
    for array, answers in zip(arrays, [session.run([array]) for array in arrays], strict=True):
        for answer, expected in zip(
            answers, (array, array.reshape(-1, 6), [1, 2], -array, -array.ravel()), strict=True
        ):
            np.testing.assert_array_equal(answer, expected)


def test_equal_steps_share_their_delegates():
    x = y = batch("x", 10)
    for _ in range(200):
        y = ir.elementwise("tanh", ir.scan("softmax", y, 1) + y)
    assert emit(ir.Graph((x,), (y,)), 8).count(b"XH00") == 3


@pytest.mark.slow
@given(st.data())
def test_the_memory_plan_keeps_each_tensor_until_its_last_reader(data):
    steps = []
    for time in range(20):
        size = data.draw(st.integers(1, 4))
        reads = data.draw(st.lists(st.sampled_from(steps), max_size=3)) if steps else []
        steps.append(Instruction(time, size, [s.result for s in reads], [s.result for s in reads if s.size == size]))
    outputs = data.draw(st.lists(st.integers(0, 19), max_size=3))
    offsets, size = plan_memory(steps, outputs)
    block = np.full(size, -1)

    def cells(value):
        return block[offsets[value] : offsets[value] + steps[value].size]

    for step in steps:
        assert all((cells(value) == value).all() for value in step.reads)
        cells(step.result)[:] = step.result
        assert len(cells(step.result)) == step.size
        assert all((cells(value) == value).all() for value in step.reads if value not in step.may_overwrite)
    assert all((cells(value) == value).all() for value in outputs)


def test_a_chain_needs_memory_for_two_links():
    steps = [Instruction(time, 100, [time - 1], []) for time in range(50)]
    assert plan_memory(steps, [49])[1] == 200


def test_a_run_folder_may_be_called_executorch(tmp_path, monkeypatch):
    (tmp_path / "executorch" / "data").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    x, given = batch("x", 3), normal(2, 3)
    np.testing.assert_array_equal(run_graph(ir.Graph((x,), (-x,)), "executorch", given)[0], -given)


def test_the_error_function_is_right_for_small_and_large_numbers():
    sizes = np.concatenate([np.linspace(0, 6, 2000), np.logspace(-30, 38, 200), [np.inf]]).astype(np.float32)
    numbers, x = np.stack([sizes, -sizes]), batch("x", len(sizes))
    (given,) = run_graph(ir.Graph((x,), (ir.elementwise("erf", x),)), "executorch", numbers)
    np.testing.assert_allclose(given, torch.from_numpy(numbers).double().erf(), rtol=1e-6)
