"""Rules for batch, instance, layer and group normalisation, which are one formula over different axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exporters import ir
from exporters.ir import Value
from exporters.tracing.rules.tables import rewrite, rule

Triple = tuple[Value | None, Value | None, Value | None]


def _normalise(x: Value, axes: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Triple:
    """Return the output, the mean, and one over the standard deviation."""
    mean = ir.mean(x, axes)
    centred = x - mean
    scale = 1.0 / ir.elementwise("sqrt", ir.mean(centred * centred, axes) + eps)
    return _affine(centred, scale, weight, bias), mean, scale


def _affine(centred: Value, scale: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight and (scale * weight).size < centred.size:
        return centred * (scale * weight) + (bias or 0)
    return centred * scale * (weight or 1) + (bias or 0)


def _gradients(
    grad: Value, x: Value, axes: Sequence[int], weight: Value | None, mean: Value, scale: Value, shared: Sequence[int]
) -> Triple:
    """Return the gradients of the input, weight and bias. Along the `shared` axes a weight serves many elements."""
    normal, weighted = (x - mean) * scale, grad * (weight or 1)
    of_input = (weighted - ir.mean(weighted, axes) - normal * ir.mean(weighted * normal, axes)) * scale
    return of_input, ir.total(grad * normal, shared), ir.total(grad, shared)


@rule("native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Triple:
    return _normalise(x, range(x.rank - len(shape), x.rank), weight, bias, eps)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[int], mean: Value, scale: Value, weight: Value | None, *_: Any
) -> Triple:
    first = x.rank - len(shape)
    return _gradients(grad, x, range(first, x.rank), weight, mean, scale, range(first))


def _grouped(x: Value, groups: int) -> Value:
    return ir.reshape(x, ir.resized(x.shape, 1, groups, x.shape[1] // groups))


def _per_channel(vector: Value | None, x: Value, groups: int) -> Value | None:
    return vector and _grouped(ir.along(vector, 1, x.rank), groups)


@rule("native_group_norm")
def _group_norm(x: Value, weight: Value | None, bias: Value | None, *sizes: Any) -> Triple:
    groups, eps = sizes[-2:]
    weight, bias = (_per_channel(vector, x, groups) for vector in (weight, bias))
    return _normalise(_grouped(x, groups), range(2, x.rank + 1), weight, bias, eps)


@rule("native_group_norm_backward")
def _group_norm_backward(grad: Value, x: Value, mean: Value, scale: Value, weight: Value | None, *sizes: Any) -> Triple:
    """Sum over each channel's space first, since all three gradients need only those sums."""
    groups = sizes[-2]
    mean, scale = (ir.reshape(moment, moment.shape + (1,) * (x.rank - 1)) for moment in (mean, scale))
    shape, space = _grouped(x, groups).shape, range(3, x.rank + 1)
    grad, centred, gain = _grouped(grad, groups), _grouped(x, groups) - mean, _per_channel(weight, x, groups) or 1
    of_weight, of_bias = ir.total(grad * centred, space) * scale, ir.total(grad, space)
    slope, offset = (ir.total(each * gain, [2]) * scale / math.prod(shape[2:]) for each in (of_weight, of_bias))
    of_input = grad * (scale * gain) - (centred * (slope * scale) + offset)
    return of_input, ir.total(of_weight, [0]), ir.total(of_bias, [0])


@rewrite("native_batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """This is a rewrite and not a rule, since it writes to its running statistics."""
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    var, mean = torch.var_mean(x, axes, correction=0) if training else (running_var, running_mean)
    if training and running_mean is not None:
        count = x.numel() // x.shape[1]
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * count / (count - 1), momentum)
    scale = (var + eps).rsqrt()
    y = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return y if bias is None else y + bias.view(shape), mean.clone(), scale


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    _mean: Any,
    _var: Any,
    mean: Value,
    scale: Value,
    training: bool,
    *_: Any,
) -> Triple:
    """Reuse the parameters' gradients for the input's, since the weight is the same along every reduced axis."""
    axes, count = [0, *range(2, x.rank)], x.size // x.shape[1]
    centred, scale = x - ir.along(mean, 1, x.rank), ir.along(scale, 1, x.rank)
    of_weight, of_bias = ir.total(grad * centred, axes) * scale, ir.total(grad, axes)
    if training:
        grad = grad - (centred * (of_weight * scale / count) + of_bias / count)
    return grad * (scale * (ir.along(weight, 1, x.rank) if weight else 1)), of_weight, of_bias


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(grad: Value, direction: Value, length: Value, norm: Value, dim: int) -> tuple[Value, Value]:
    unit = direction / norm
    of_length = ir.total(grad * unit, [axis for axis in range(grad.rank) if axis != dim])
    return (grad - unit * of_length) * (length / norm), of_length
