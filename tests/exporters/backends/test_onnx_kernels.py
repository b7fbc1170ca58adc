"""Large convolutions go to ONNX Runtime's own kernels. Here small ones do too, so that any setting is quick to try."""

from contextlib import contextmanager
from unittest.mock import patch

import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from exporters.backends.onnx import kernels
from exporters.lowering import convolutions
from tests.support.compiling import Lambda, assert_trains_as_pytorch, normal


@contextmanager
def native_kernels():
    with patch.object(kernels, "_MAX_PATCHES", 0), patch.object(convolutions, "batch_last_test") as test:
        test.return_value = lambda node: False
        yield


def operators(bundle):
    return [node.op_type for node in onnx.load_from_string(bytes(bundle.read("train.onnx"))).graph.node]


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
@pytest.mark.extended
def test_any_convolution(data):
    rank, groups, is_transposed = (data.draw(st.sampled_from(each)) for each in ([2, 1, 3], [1, 2], [False, True]))
    kernel, stride, padding, dilation, size = (
        data.draw(st.tuples(*[st.integers(low, high)] * rank)) for low, high in [(1, 3), (1, 3), (0, 2), (1, 2), (5, 7)]
    )
    assume(max(kernel) > 1)
    more = {"output_padding": [data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]}
    torch.manual_seed(0)
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(
        4, 6, kernel, stride, padding, dilation=dilation, groups=groups, **more if is_transposed else {}
    )
    model = Lambda(lambda m, x: m.layer(x + m.shift), layer=layer, shift=nn.Parameter(torch.zeros(4, *size)))
    with native_kernels():
        bundle = assert_trains_as_pytorch(model, normal(4, *size), lr=1.0, rows=(3, 1), engines=["onnx"])
    assert {"Conv", "ConvTranspose"} <= set(operators(bundle))


@pytest.mark.parametrize("padding", [0, 1])
def test_an_output_padding_as_large_as_the_stride(padding):
    torch.manual_seed(0)
    layer = nn.ConvTranspose2d(4, 6, (1, 2), padding=padding, dilation=(1, 2), output_padding=(0, 1))
    model = Lambda(lambda m, x: m.layer(x + m.shift), layer=layer, shift=nn.Parameter(torch.zeros(4, 5, 5)))
    with native_kernels():
        assert_trains_as_pytorch(model, normal(4, 5, 5), lr=1.0, rows=(3, 1), engines=["onnx"])


@pytest.mark.parametrize(("size", "is_halved"), [((4, 6), True), ((5, 6), False)])
def test_a_pool_among_large_convolutions_sends_a_tie_to_the_first_maximum(size, is_halved):
    layer, shift = nn.Conv2d(2, 2, 3, padding=1), nn.Parameter(torch.zeros(2, *size))
    model = Lambda(lambda m, x: m.layer(F.max_pool2d(x.round() + m.shift, 2)), layer=layer, shift=shift)
    with native_kernels():
        bundle = assert_trains_as_pytorch(model, normal(2, *size), lr=1.0, rows=(8,), engines=["onnx"])
    assert ("MaxUnpool" in operators(bundle)) == is_halved


@pytest.mark.slow
def test_a_gradient_changes_its_layout_once_on_its_way_back_along_a_residual_stream():
    def transposes(blocks):
        torch.manual_seed(0)
        bodies = (nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)) for _ in range(blocks))
        layers = (Lambda(lambda m, x: (x + m.body(x)).relu(), body=body) for body in bodies)
        with native_kernels():
            convolutions.batch_last_test.return_value = lambda node: node.attrs["windows"][0].stride == 2
            model = nn.Sequential(*layers, nn.Conv2d(2, 2, 3, 2))
            return operators(assert_trains_as_pytorch(model, normal(2, 5, 6), engines=["onnx"])).count("Transpose")

    assert transposes(3) - transposes(2) == 3  # They are a kernel's gradient and its two arguments.


@pytest.mark.slow
def test_a_recurrent_weights_gradient_is_one_product():
    torch.manual_seed(0)
    model = Lambda(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.RNN(2, 3, batch_first=True))
    few, many = (assert_trains_as_pytorch(model, normal(steps, 2), engines=["onnx"]) for steps in (4, 8))
    assert operators(many).count("Gemm") - operators(few).count("Gemm") == 4 * 2  # One forwards and one backwards.
