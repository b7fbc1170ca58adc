"""Rules for arithmetic, comparisons, activations and their gradients."""

import math
from functools import partial
from typing import Any

from exporters import ir
from exporters.ir import Operand, Value, spatial
from exporters.ir import elementwise as op
from exporters.tracing.rules.tables import RULES, rule

_SAME = "abs ceil cos erf exp floor log maximum minimum mul neg relu sigmoid sign sin sqrt tanh"
_RENAMED = {
    "eq": "equal",
    "le": "less_equal",
    "lt": "less",
    "sgn": "sign",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}

RULES.update({name: partial(op, name) for name in _SAME.split()})
RULES.update({name: partial(op, ours) for name, ours in _RENAMED.items()})
RULES.update({f"logical_{name}": partial(op, name) for name in ("and", "not", "or")})
RULES.update(
    add=lambda a, b, alpha=1: op("add", a, ir.number(b) * alpha),
    sub=lambda a, b, alpha=1: op("sub", a, ir.number(b) * alpha),
    rsub=lambda a, b, alpha=1: b - a * alpha,
    addcmul=lambda x, a, b, value=1: x + a * value * b,
    addcdiv=lambda x, a, b, value=1: x + a * value / b,
    lerp=lambda a, b, weight: a + (b - a) * weight,
    reciprocal=lambda x: 1.0 / x,
    rsqrt=lambda x: 1.0 / op("sqrt", x),
    exp2=lambda x: op("exp", x * math.log(2)),
    log2=lambda x: op("log", x) / math.log(2),
    log10=lambda x: op("log", x) / math.log(10),
    tan=lambda x: op("sin", x) / op("cos", x),
    cosh=lambda x: (op("exp", x) + op("exp", -x)) * 0.5,
    hypot=lambda a, b: op("sqrt", a * a + b * b),
    trunc=lambda x: op("sign", x) * op("floor", op("abs", x)),
    round=lambda x, decimals=0: op("round", x * 10**decimals) / 10**decimals,
    gt=lambda a, b: a > b,
    ge=lambda a, b: a >= b,
    ne=lambda a, b: op("not", op("equal", a, b)),
    isnan=lambda x: op("not", op("equal", x, x)),
    isinf=lambda x: op("equal", op("abs", x), math.inf),
    logical_xor=lambda a, b: op("not", op("equal", ir.cast(a, "bool"), ir.cast(b, "bool"))),
    where=ir.where,
    masked_fill=lambda x, mask, fill: ir.where(mask, fill, x),
    hardtanh=lambda x, low=-1, high=1: op("minimum", op("maximum", x, low), high),
    silu=lambda x: x * op("sigmoid", x),
    hardshrink_backward=lambda grad, x, width: grad * (op("abs", x) > width),
    softshrink_backward=lambda grad, x, width: grad * (op("abs", x) > width),
    sigmoid_backward=lambda grad, y: grad * (y - y * y),
    tanh_backward=lambda grad, y: grad * (1 - y * y),
)


def _bitwise(name: str, *operands: Operand) -> Any:
    return RULES[f"logical_{name}"](*operands) if ir.promote(*operands)[0].dtype == "bool" else NotImplemented


RULES.update({f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "not", "or", "xor")})


@rule("clamp")
def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else op("maximum", x, min)
    return x if max is None else op("minimum", x, max)


@rule("log1p")
def log1p(x: Value) -> Value:
    """Use the series near 0, where `1 + x` would round `x` away and make the log of a small softplus infinite."""
    return ir.where(op("abs", x) < 0.01, x + x * x * (x / 3 - 0.5), op("log", x + 1))


@rule("expm1")
def _expm1(x: Value) -> Value:
    """Use the series near 0, where subtracting 1 would leave only the exponential's rounding error."""
    series = x + x * x * (0.5 + x * (1 / 6 + x * (1 / 24 + x / 120)))
    return ir.where(op("abs", x) < 0.1, series, op("exp", x) - 1)


RULES.update(
    sinh=lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    asinh=lambda x: op("sign", x) * log1p(op("abs", x) + x * x / (op("sqrt", x * x + 1) + 1)),
    atanh=lambda x: (log1p(x) - log1p(-x)) * 0.5,
)


@rule("signbit")
def is_negative(x: Value) -> Value:
    """Test the sign of `x`. That of a zero shows in its reciprocal."""
    return x + 1 / x < 0


@rule("copysign")
def with_sign_of(size: Operand, sign: Operand) -> Value:
    return op("abs", size) * (1.0 - is_negative(ir.number(sign)) * 2.0)


def _unless_nan(name: str, a: Value, b: Value) -> Value:
    return ir.where(op("equal", a, a), ir.where(op("equal", b, b), op(name, a, b), a), b)


RULES.update(fmax=partial(_unless_nan, "maximum"), fmin=partial(_unless_nan, "minimum"))


@rule("frexp")
def _mantissa_and_exponent(x: Value) -> tuple[Value, Value]:
    """Take the nearest power of 2 first, since a rounded logarithm cannot tell which side of one a number is on."""
    size = op("abs", x)
    is_ordinary = op("and", size > 0, size < math.inf)
    nearest = ir.where(is_ordinary, op("minimum", op("round", RULES["log2"](size)), 127), 0)
    scaled = x / op("pow", 2.0, nearest)
    is_above = op("and", is_ordinary, op("abs", scaled) >= 1)
    return scaled / (is_above + 1.0), nearest + is_above


@rule("div")
def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    a, b = ir.promote(a, b)
    if rounding_mode is None:
        return a / b
    if a.dtype == "float32":
        return op("floor", a / b) if rounding_mode == "floor" else RULES["trunc"](a / b)
    towards_zero = op("div", a, b)
    return towards_zero - ((a - towards_zero * b) * b < 0) if rounding_mode == "floor" else towards_zero


RULES.update(
    floor_divide=partial(_divide, rounding_mode="floor"),
    remainder=lambda a, b: a - _divide(a, b, "floor") * b,
    fmod=lambda a, b: a - _divide(a, b, "trunc") * b,
)


@rule("pow")
def _power(base: Operand, exponent: Operand) -> Value:
    """Write out the usual exponents, since the general kernel is many times slower."""
    base = ir.number(base)
    match exponent:
        case 2:
            return base * base
        case 3:
            return base * base * base
        case 0.5:
            return op("sqrt", base)
        case -0.5 | -1 | -2:
            return 1.0 / _power(base, -exponent)
    return op("pow", base, exponent)


def _may_be_infinite(grad: Value, depth: int = 4) -> bool:
    """Whether `grad` comes straight from dividing by an activation, as the gradient of a root or a log does."""
    if grad.op == "pow" or (grad.op == "div" and grad.args[1].is_batched):
        return True
    passes_on = grad.op in ("add", "expand", "mul", "neg", "permute", "reshape")
    return passes_on and depth > 0 and any(_may_be_infinite(arg, depth - 1) for arg in grad.args)


def _gated(grad: Value, is_open: Value) -> Value:
    """Zero `grad` where the gate is shut. A product is faster than `where`, but would turn infinity into NaN."""
    return ir.where(is_open, grad, 0) if _may_be_infinite(grad) else grad * is_open


@rule("threshold_backward")
def _threshold_backward(grad: Value, x: Value, threshold: float) -> Value:
    source = x.args[0] if x.op == "permute" else x
    if threshold == 0 and source.op == "relu" and not _may_be_infinite(grad):
        return spatial.relu_grad(grad, x)
    return _gated(grad, x > threshold)


@rule("hardtanh_backward")
def _hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    y = RULES["hardtanh"](x, low, high)  # The next layer keeps this anyway, so `x` need not be kept.
    return _gated(grad, op("and", y > low, y < high))


@rule("hardsigmoid")
def _hardsigmoid(x: Value) -> Value:
    return _clamp(x * (1 / 6) + 0.5, 0, 1)


@rule("hardswish_backward")
def _hardswish_backward(grad: Value, x: Value) -> Value:
    gate = _hardsigmoid(x)
    slope = gate + (gate - 0.5) * (op("abs", x) < 3)
    return (ir.where(x > -3, grad, 0) if _may_be_infinite(grad) else grad) * slope


RULES.update(
    hardswish=lambda x: x * _hardsigmoid(x),
    hardsigmoid_backward=lambda grad, x: _gated(grad, op("abs", x) < 3) * (1 / 6),
)


def _gelu_gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """Return the share of `x` that passes, and that share's derivative."""
    if approximate == "tanh":
        scale, square = math.sqrt(2 / math.pi), x * x
        tanh = op("tanh", x * (square * (0.044715 * scale) + scale))
        return tanh * 0.5 + 0.5, (1 - tanh * tanh) * (square * (1.5 * 0.044715 * scale) + 0.5 * scale)
    return op("erf", x * math.sqrt(0.5)) * 0.5 + 0.5, op("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


@rule("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    return x * _gelu_gate(x, approximate)[0]


@rule("gelu_backward")
def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)
