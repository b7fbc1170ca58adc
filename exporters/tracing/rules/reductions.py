"""Rules for sums, extremes, softmax and matrix products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from exporters import ir
from exporters.ir import Value
from exporters.ir import elementwise as op
from exporters.tracing.rules.tables import RULES, rule

Axes = int | Sequence[int] | None


def _axes(x: Value, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.rank)


def _reduce(name: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return ir.reduce(name, x, _axes(x, dim))


def _position(name: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = ir.reshape(x, [-1]) if dim is None else x
    return ir.argmax(x if name == "max" else -x, dim or 0)


def _extreme(name: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _reduce(name, x) if dim is None else (_reduce(name, x, dim), _position(name, x, dim))


RULES.update(
    sum=partial(_reduce, "sum"),
    amax=partial(_reduce, "max"),
    amin=partial(_reduce, "min"),
    max=partial(_extreme, "max"),
    min=partial(_extreme, "min"),
    argmax=partial(_position, "max"),
    argmin=partial(_position, "min"),
    any=lambda x, dim=None, keepdim=False: _reduce("max", ir.cast(x, "bool"), dim),
    all=lambda x, dim=None, keepdim=False: _reduce("min", ir.cast(x, "bool"), dim),
    mean=lambda x, dim=None, keepdim=False: ir.mean(x, _axes(x, dim)),
    cumsum=partial(ir.scan, "cumsum"),
    _softmax=lambda x, dim, half_to_float: ir.scan("softmax", x, dim),
    _log_softmax=lambda x, dim, half_to_float: ir.scan("log_softmax", x, dim),
    _softmax_backward_data=lambda grad, y, dim, dtype: y * (grad - ir.total(grad * y, [dim])),
    _log_softmax_backward_data=lambda grad, y, dim, dtype: grad - op("exp", y) * ir.total(grad, [dim]),
    mm=ir.matmul,
    bmm=ir.matmul,
    mv=lambda a, b: ir.matmul(a, ir.unsqueeze(b, 1)),
    dot=lambda a, b: ir.total(a * b, [0]),
)


@rule("addmm", "baddbmm")
def _add_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = ir.matmul(a, b) * alpha
    return product + bias * beta if beta else product


@rule("addbmm")
def _add_products(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    side_by_side = ir.reshape(ir.move_axis(a, 0, 1), [a.shape[1], -1])
    return _add_product(bias, side_by_side, ir.reshape(b, [-1, b.shape[2]]), beta, alpha)


@rule("_safe_softmax")
def _softmax_of_masked(x: Value, dim: int, dtype: Any = None) -> Value:
    """Give zeros, not NaN, for an attention query whose keys are all masked.

    Where the scores are a product plus a mask, the mask alone tells which queries those are, and it is far smaller.
    """
    scores, mask = x.args if x.op == "add" else (x, ir.constant(0.0))
    if not _is_product(scores):
        scores, mask = ir.constant(0.0), x
    mask = ir.with_rank(mask, x.rank)
    if (known := ir.constant_array(mask)) is not None and (known > -math.inf).any(dim).all():
        return ir.scan("softmax", x, dim)
    has_key = ir.reduce("max", mask, [dim]) > -math.inf
    return ir.scan("softmax", scores + op("maximum", mask, ir.where(has_key, -math.inf, 0)), dim) * has_key


def _is_product(x: Value) -> bool:
    return _is_product(x.args[0]) if x.op == "reshape" else x.op == "matmul"


@rule("var_mean")
def _variance_and_mean(
    x: Value, dim: Axes = None, correction: Any = None, keepdim: bool = False
) -> tuple[Value, Value]:
    mean = ir.mean(x, _axes(x, dim))
    freedom = ir.number(x.size // mean.size) - (1 if correction is None else correction)
    return ir.total((x - mean) * (x - mean), _axes(x, dim)) / freedom, mean


RULES.update(
    var=lambda *args, **settings: _variance_and_mean(*args, **settings)[0],
    std=lambda *args, **settings: op("sqrt", _variance_and_mean(*args, **settings)[0]),
)


@rule("linalg_vector_norm")
def _norm(x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    if math.isinf(ord):
        return _reduce("max" if ord > 0 else "min", op("abs", x), dim)
    if ord == 0:
        return _reduce("sum", ir.cast(x, "bool"), dim)
    power = RULES["pow"]
    return power(_reduce("sum", power(x if ord == 2 else op("abs", x), ord), dim), 1 / ord)
