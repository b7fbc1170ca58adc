"""Every way to lower a convolution and its gradients gives PyTorch's numbers, for any shape of window."""

import itertools
import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from device_runtime.engines import ENGINES
from exporters import ir
from exporters.ir import spatial
from exporters.ir.lengths import Length
from exporters.lowering import convolutions, depthwise, im2col, tiles, winograd
from tests.support.compiling import Lambda, assert_trains_as_pytorch, compile_model, normal, run_graph, train_config


def passes(sizes, kernel, stride=1, padding=0, dilation=1, *, inputs=3, outputs=3, groups=1):
    """Return the inputs of a convolution and of its two gradients, their arrays, the nodes, and PyTorch's answers."""
    torch.manual_seed(0)
    x, weight = torch.randn(3, inputs, *sizes), torch.randn(outputs, inputs // groups, *kernel)
    convolve = getattr(F, f"conv{len(sizes)}d")
    y = convolve(x.requires_grad_(), weight.requires_grad_(), None, stride, padding, dilation, groups)
    grad = torch.randn_like(y)
    settings = (np.broadcast_to(each, len(sizes)).tolist() for each in (stride, padding, dilation))
    windows = tuple(map(spatial.Window, sizes, kernel, *settings, y.shape[2:]))
    a, g = (ir.placeholder(name, (ir.BATCH, *each.shape[1:]), "float32") for name, each in (("x", x), ("g", grad)))
    w = ir.placeholder("w", weight.shape, "float32")
    builders = (spatial.conv, a, w), (spatial.conv_input_grad, g, w), (spatial.conv_weight_grad, g, a)
    nodes = [build(first, second, windows, groups) for build, first, second in builders]
    answers = [each.detach().numpy() for each in (y, *torch.autograd.grad(y, (x, weight), grad))]
    return (a, w, g), [each.detach().numpy() for each in (x, weight, grad)], nodes, answers


def assert_lowers(case, ways, engines=("onnx",)):
    """`ways(node)` gives the lowerings of a node that are to be tried."""
    inputs, arrays, nodes, answers = case
    tried = [(way, answer) for node, answer in zip(nodes, answers, strict=True) for way in ways(node)]
    assert len(tried) >= len(nodes)
    for engine in engines:
        given = run_graph(ir.Graph(inputs, tuple(way for way, _ in tried)), engine, *arrays)
        for result, (_, answer) in zip(given, tried, strict=True):
            np.testing.assert_allclose(result, answer, atol=1e-5 * np.abs(answer).max())


WINDOWS = [  # The sizes, kernel, stride, padding and dilation.
    ((7, 9), (3, 3), 1, 1, 1),
    ((9, 8), (3, 3), 2, 1, 1),
    ((11, 6), (5, 2), (2, 3), (2, 0), 1),
    ((8, 7), (2, 3), (3, 1), (3, 0), (1, 2)),  # Some outputs see only padding, and some inputs are never seen.
    ((6, 10), (1, 3), 2, (0, 4), (1, 3)),
    ((23,), (4,), 2, 1, 2),
    ((4, 5, 3), (3, 2, 3), (1, 2, 1), 1, 1),
]


@pytest.mark.parametrize("positions", [1, 3, None])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_a_depthwise_convolution_by_tiles_of_any_size(window, positions, monkeypatch):
    def tiling(windows, rows, is_forwards):
        if positions:
            return tiles.Tiling.of([(tiles.backwards, tiles.forwards)[is_forwards](x, positions) for x in windows])
        wholes = [(tiles.whole(each.size), tiles.whole(each.count)) for each in windows]
        return tiles.Tiling.of([pair if is_forwards else pair[::-1] for pair in wholes])

    monkeypatch.setattr(depthwise, "_cheapest", tiling)
    assert_lowers(passes(*window, groups=3), lambda node: [depthwise.lower(node, 8)])


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("outputs", [2, 40])
def test_a_grouped_convolution_by_patches(window, outputs):
    assert_lowers(passes(*window, inputs=4, outputs=outputs, groups=2), lambda node: [im2col.RULES[node.op](node)])


def winograd_ways(node):
    tilings = winograd.tilings(node.attrs["windows"], is_forwards=node.op == "conv", rounds_little=False)
    return [winograd.lower(node, tiling) for tiling in tilings]


@pytest.mark.parametrize(
    ("sizes", "kernel", "padding"),
    [
        ((7, 9), (3, 3), 1),
        ((3, 10), (3, 3), (0, 3)),
        ((8, 5), (5, 2), (2, 0)),
        ((5, 6), (1, 3), 1),
        ((13,), (4,), 2),
        ((3, 4, 5), (3, 1, 3), (1, 0, 1)),
    ],
    ids=str,
)
def test_winograds_filtering_by_every_tiling(sizes, kernel, padding):
    assert_lowers(passes(sizes, kernel, padding=padding, outputs=5), winograd_ways)


@pytest.mark.slow
def test_tiles_on_executorch():
    assert_lowers(passes((7, 9), (3, 3), padding=1, outputs=5), winograd_ways, ["executorch"])
    for window in WINDOWS[:2]:
        assert_lowers(passes(*window, groups=3), lambda node: [depthwise.lower(node, 8)], ["executorch"])


@pytest.mark.parametrize("window", [WINDOWS[1], ((9, 9), (3, 3), 1, 1, 2), ((9, 9), (7, 7), 1, 1, 1)], ids=str)
def test_winograds_filtering_leaves_strides_dilations_and_large_kernels(window):
    assert not winograd_ways(passes(*window)[2][0])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_blank_patch_gives_exactly_zero_unless_a_mean_is_taken(engine):
    """A ReLU is shut at 0, so rounding there would send a bias the gradient of an image's whole background."""
    (x, weight, _), (image, kernel, _), (y, *_), _ = passes((16, 16), (3, 3), padding=1, inputs=128, outputs=128)
    image[..., 6:] = 0
    for each in y, y - ir.constant(np.zeros((1, 128, 1, 1))):  # A frozen BatchNorm's mean starts at 0.
        is_open, _ = run_graph(ir.Graph((x, weight), (each > 0, ir.total(each, range(4)))), engine, image, kernel)
        assert not is_open[..., 7:].any()
    centred = ir.Graph((x, weight), (y - ir.mean(y, [0, 2, 3]),))
    (marked,) = (node for node in convolutions.prepare(centred, 8).nodes() if node.op == "conv")
    tiling = convolutions._tiling(marked, 8)
    assert 9 < math.prod(spatial.kernels(tiling.reads)) <= 24


@pytest.fixture
def tilings(monkeypatch):
    """The operations that are lowered in tiles, which are chosen wherever they apply."""
    tilings, lower = [], winograd.lower
    monkeypatch.setattr(winograd, "lower", lambda node, tiling: tilings.append(node.op) or lower(node, tiling))
    monkeypatch.setattr(convolutions, "_cost_by_patches", lambda node, rows: math.inf)
    return tilings


@pytest.mark.slow
def test_a_network_of_every_kind_of_block_trains_as_in_pytorch(tilings):
    torch.manual_seed(0)
    excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(64, 64, 1), nn.Hardsigmoid())
    model = nn.Sequential(
        *(nn.Conv2d(2, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU6()),
        *(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.GroupNorm(4, 64), nn.Hardswish()),
        Lambda(lambda m, x: x * m.excite(x), excite=excite),
        *(nn.Conv2d(64, 64, 3, 2, 1, groups=64, bias=False), nn.BatchNorm2d(64), nn.Tanh(), nn.AvgPool2d(3, 2, 1)),
    )
    assert_trains_as_pytorch(model, normal(2, 8, 7), rows=(8, 3))
    assert set(tilings) == set(convolutions.OPERATIONS)


@pytest.mark.slow
def test_a_gradient_of_zero_moves_no_weight_under_an_optimizer_that_ignores_scale(tilings):
    """The packager would refuse the model otherwise. Only the gradient that comes from the BatchNorm has no zeros."""
    torch.manual_seed(0)
    first, second, third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
    layers = first, nn.ReLU(), second, nn.BatchNorm2d(8), nn.ReLU(), third, nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)
    compile_model(nn.Sequential(*layers), (8, 2, 2), train_config(("Adagrad", {})))
    assert [op for op in tilings if op != "conv"] == ["conv_input_grad"]


@pytest.mark.slow
def test_a_frozen_backbones_depthwise_kernels_are_packed_unless_a_gradient_passes_through():
    def block(stride):
        layers = nn.Conv2d(6, 6, 3, stride, 1, groups=6), nn.BatchNorm2d(6), nn.ReLU6(), nn.Conv2d(6, 6, 1)
        frozen = nn.Sequential(*layers, nn.BatchNorm2d(6)).requires_grad_(False)
        for vector in (each for each in frozen.state_dict().values() if each.ndim == 1):
            vector.uniform_(0.5, 2)
        return Lambda(lambda m, x: m.frozen.eval()(x), frozen=frozen)

    torch.manual_seed(0)
    bundle = assert_trains_as_pytorch(nn.Sequential(block(2), nn.Conv2d(6, 6, 1), block(1)), normal(6, 9, 7))
    for name, packed in ("train.onnx", 1), ("evaluate.onnx", 2):
        constants = onnx.load_from_string(bytes(bundle.read(name))).graph.initializer
        assert [list(each.dims) for each in constants].count([6, 1, 3, 3]) == packed


@pytest.mark.parametrize("window", [(3, 2, 1, 1), (4, 1, 3, 2), (2, 3, 0, 1)], ids=str)
def test_a_depthwise_convolution_along_a_free_length(window):
    kernel, stride, padding, dilation = window
    length = Length("time", 7, 40).size
    count = (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    windows = spatial.Window(length, *window, count), spatial.Window(5, 3, 1, 1, 1, 5)
    x, w = ir.placeholder("x", (ir.BATCH, 3, length, 5), "float32"), ir.placeholder("w", (3, 1, kernel, 3), "float32")
    y = spatial.conv(x, w, windows, 3)
    graph = ir.Graph((x, w), (y, spatial.conv_input_grad(y, w, windows, 3), spatial.conv_weight_grad(y, x, windows, 3)))
    torch.manual_seed(0)
    for engine, size in itertools.product(ENGINES, (7, 12)):
        image, weight = torch.randn(2, 3, size, 5, requires_grad=True), torch.randn(w.shape, requires_grad=True)
        result = F.conv2d(image, weight, None, (stride, 1), (padding, 1), (dilation, 1), 3)
        given = run_graph(graph, engine, image.detach().numpy(), weight.detach().numpy())
        for ours, answer in zip(given, (result, *torch.autograd.grad(result, (image, weight), result)), strict=True):
            np.testing.assert_allclose(ours, answer.detach(), rtol=1e-4, atol=1e-4)
