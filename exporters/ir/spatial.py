"""Convolution and pooling, on `[batch, channel, *space]`. Each back end lowers these as suits its runtime."""

import math
from dataclasses import dataclass

from exporters.ir.lengths import extremes, is_free
from exporters.ir.value import Shape, Value


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    size: int
    """The length of the input."""
    kernel: int
    stride: int
    padding: int
    dilation: int
    count: int
    """The number of positions that the kernel takes, which is the length of the output."""

    @property
    def span(self) -> int:
        """The length that the kernel passes over, from the start of the padding."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the kernel passes the end of the input; negative if it never reaches it."""
        return self.span - self.padding - self.size

    @property
    def end_padding(self) -> int:
        """The padding after the input that the kernel needs, which is enough for any free length."""
        return max(extremes(self.overhang)[1], 0)


Windows = tuple[Window, ...]


def sizes(windows: Windows) -> Shape:
    return tuple(window.size for window in windows)


def kernels(windows: Windows) -> Shape:
    return tuple(window.kernel for window in windows)


def counts(windows: Windows) -> Shape:
    return tuple(window.count for window in windows)


def are_free(windows: Windows) -> bool:
    """Whether the kernel slides along a free length."""
    return is_free(*sizes(windows))


def taps(windows: Windows) -> int:
    return math.prod(kernels(windows))


def conv(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    shape = (x.shape[0], weight.shape[0], *counts(windows))
    return Value("conv", (x, weight), shape, "float32", {"windows": windows, "groups": groups})


def conv_input_grad(grad: Value, weight: Value, windows: Windows, groups: int) -> Value:
    """Make a convolution's gradient by its input, which is also the forward pass of a transposed convolution."""
    shape = (grad.shape[0], weight.shape[1] * groups, *sizes(windows))
    return Value("conv_input_grad", (grad, weight), shape, "float32", {"windows": windows, "groups": groups})


def conv_weight_grad(grad: Value, x: Value, windows: Windows, groups: int) -> Value:
    shape = (grad.shape[1], x.shape[1] // groups, *kernels(windows))
    return Value("conv_weight_grad", (grad, x), shape, "float32", {"windows": windows, "groups": groups})


def kernel_of(node: Value) -> Value:
    """Return the weight of a convolution or of its input's gradient, or else the node, which has the weight's shape."""
    return node if node.op == "conv_weight_grad" else node.args[1]


def max_pool(x: Value, windows: Windows) -> Value:
    return Value("max_pool", (x,), (*x.shape[:2], *counts(windows)), "float32", {"windows": windows})


def max_pool_grad(grad: Value, x: Value, windows: Windows) -> Value:
    """Make a max pool's gradient. A tie goes to the first maximum, as in PyTorch."""
    return Value("max_pool_grad", (grad, x), x.shape, "float32", {"windows": windows})


def sum_pool(x: Value, windows: Windows) -> Value:
    return Value("sum_pool", (x,), (*x.shape[:2], *counts(windows)), "float32", {"windows": windows})


def sum_pool_grad(grad: Value, windows: Windows) -> Value:
    return Value("sum_pool_grad", (grad,), (*grad.shape[:2], *sizes(windows)), "float32", {"windows": windows})


def relu_grad(grad: Value, output: Value) -> Value:
    """Keep `grad` where a ReLU's `output` is positive. It is an operation so that lowering can move it past a pool."""
    return Value("relu_grad", (grad, output), output.shape, "float32")
