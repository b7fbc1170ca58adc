"""Operations rewritten as others that XNNPACK has, or in the one form that a quick kernel takes.

Transposes are settled by now, so these rules build some nodes directly, where the functions of `ir` would move them.
"""

import math

from exporters import ir
from exporters.ir import Graph, Value
from exporters.lowering.rewrites import as_clamp, mark_tests_of_data, view

_FINITE = 1e30  # A difference from a number under this never overflows to a wrong sign or comes to NaN.
_LONG_RUN = 256  # Elements.
_SATURATED = 200  # A sigmoid is exactly 0 or 1 by here, and XNNPACK's gives NaN for some far larger numbers.

_ERF = (1.12837927, 0.102769055, -1.91826717e-4, -6.19789731e-4, 8.76399212e-5, -5.66903577e-6, 1.41894121e-7)
"""The polynomial `p`, lowest power first, that best fits `erf(x) = tanh(x p(x²))` up to 4. It is right to 1 in 10⁷."""


def apply(graph: Graph) -> Graph:
    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        node = node.with_args(args)
        rule = _RULES.get(node.op)
        return (rule and rule(node)) or node

    return mark_tests_of_data(graph).map(visit).deduplicate()


def _apply(op: str, *operands: ir.Operand) -> Value:
    args = tuple(x if isinstance(x, Value) else ir.constant(x, "float32") for x in operands)
    shape = tuple(map(max, zip(*(arg.shape for arg in args if arg.rank), strict=True)))
    return Value(op, args, shape, "float32")


def _ones(*shape: int) -> Value:
    return Value("full", (), shape, "float32", {"fill": 1.0})


def _clamp(x: Value, low: float, high: float) -> Value:
    return Value("clamp", (x,), x.shape, x.dtype, {"limits": (low, high)})


def _excess(a: Value, b: Value) -> Value:
    return a if ir.constant_scalar(b) == 0 else _apply("sub", a, b)


def _is_positive(x: Value) -> Value:
    return _apply("ceil", _clamp(x, 0, 1))


def _mask(test: Value) -> Value:
    """Compute a condition as ones and zeros. XNNPACK has no comparisons, and the portable ones take 5 ns an element."""
    match test.op, test.args:
        case "less", (a, b) if _has_limit(test):
            return _is_positive(_excess(b, a))
        case "less_equal", (a, b) if _has_limit(test):
            return _apply("sub", 1, _is_positive(_excess(a, b)))
        case "not", (a,):
            return _apply("sub", 1, _mask(a))
        case "and", (a, b) if a.op == b.op == "less" and _has_limit(a) and _has_limit(b):
            return _is_positive(_apply("minimum", _excess(*a.args[::-1]), _excess(*b.args[::-1])))
        case "and" | "or", (a, b):
            return _apply("minimum" if test.op == "and" else "maximum", _mask(a), _mask(b))
    return Value("cast", (test,), test.shape, "float32")


def _has_limit(test: Value) -> bool:
    limits = [limit for limit in map(ir.constant_scalar, test.args) if limit is not None and "exact" not in test.attrs]
    return test.args[0].dtype == "float32" and any(abs(limit) < _FINITE for limit in limits)


def _cast(node: Value) -> Value | None:
    return _mask(node.args[0]) if (node.args[0].dtype, node.dtype) == ("bool", "float32") else None


def _where(node: Value) -> Value | None:
    """Choose with `prelu`, which gives `-x` for -1 and 0 for 0, and unlike a product lets no NaN through a zero."""
    if node.dtype != "float32":
        return None
    mask, result = _mask(node.args[0]), ir.constant(0.0)
    for selector, branch in (_apply("sub", 0, mask), node.args[1]), (_apply("sub", mask, 1), node.args[2]):
        if ir.constant_scalar(branch) != 0:
            result = _apply("sub", result, _apply("prelu", selector, branch))
    return result if result.shape == node.shape else None


def _minimum(node: Value) -> Value | None:
    """Apply both limits of a ReLU6, and the like, in one pass."""
    clamped = as_clamp(node)
    return _clamp(clamped[0], *clamped[1]) if clamped else None


def _pad(node: Value) -> Value | None:
    """Pad the end of one axis by concatenating, which copies six times as fast, if the runs of memory are long."""
    (x,), widths = node.args, node.attrs["widths"]
    axis, *others = (axis for axis, pair in enumerate(widths) if any(pair))
    if others or widths[axis][0] or node.dtype != "float32" or math.prod(x.shape[axis:]) < _LONG_RUN:
        return None
    margin = Value("full", (), ir.resized(x.shape, axis, widths[axis][1]), x.dtype, {"fill": float(node.attrs["fill"])})
    return Value("concat", (x, margin), node.shape, x.dtype, {"axis": axis})


def _expand(node: Value) -> Value | None:
    (x,) = node.args
    if (fill := ir.constant_scalar(x)) is not None:
        return Value("full", (), node.shape, node.dtype, {"fill": fill})
    if node.dtype != "float32":
        return None
    return _apply("mul", x, _ones(*(new if old == 1 else 1 for old, new in zip(x.shape, node.shape, strict=True))))


def _sum(node: Value) -> Value | None:
    """Sum one axis at a time, outermost first. The runtime is quick only at adding whole rows, and more exact too."""
    if not node.args[0].size:
        return None
    if node.dtype != "float32":
        return _sum_in_own_type(node)
    (x,), shape = node.args, node.args[0].shape
    for axis in node.attrs["axes"]:
        outer, count, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if inner == 1:
            x = Value("dense", (view(x, (outer, count)), _ones(1, count)), (outer, 1), x.dtype, {"transposed": True})
        else:
            x = Value("sum", (view(x, (outer, count, inner)),), (outer, 1, inner), x.dtype, {"axes": (1,)})
        shape = ir.resized(shape, axis, 1)
    return view(x, shape)


def _sum_in_own_type(node: Value) -> Value:
    """Sum over one more axis, of size 1. Along a single axis, the runtime would add in float32 whatever the type."""
    (x,), axes = node.args, (*node.attrs["axes"], node.rank)
    return view(Value("sum", (view(x, (*x.shape, 1)),), (*node.shape, 1), x.dtype, {"axes": axes}), node.shape)


def _erf(node: Value) -> Value:
    """Compute the error function, which every GELU has. The portable kernel takes 17 ns an element."""
    (x,) = node.args
    square, series = _clamp(_apply("mul", x, x), 0, 16), ir.constant(_ERF[-1])
    for coefficient in _ERF[-2::-1]:
        series = _apply("add", _apply("mul", square, series), coefficient)
    return _apply("tanh", _apply("mul", x, series))


def _take(node: Value) -> Value:
    x, index = node.args
    return view(ir.take(x, view(index, (index.size,)), node.attrs["axis"]), node.shape)


_RULES = {
    "cast": _cast,
    "erf": _erf,
    "expand": _expand,
    "hold": lambda node: node.args[0],
    "minimum": _minimum,
    "pad": _pad,
    "relu": lambda node: _clamp(node.args[0], 0, math.inf),
    "reshape": lambda node: view(node.args[0], node.shape),
    "sigmoid": lambda node: node.with_args((_clamp(node.args[0], -_SATURATED, _SATURATED),)),
    "sum": _sum,
    "take": _take,
    "where": _where,
}
