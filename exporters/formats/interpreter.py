"""A reference interpreter, which runs a forward graph on PyTorch's operators with nothing lowered or fused."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from device_runtime.narrow import widen
from device_runtime.tensors import Array
from exporters.ir import Graph, Value, loops
from exporters.ir.batch import named_shape, shape_at, size_at
from exporters.ir.graph import topological_order
from exporters.ir.lengths import is_free, lengths_in
from exporters.ir.spatial import Window, Windows, kernels, taps


def interpret(graph: Graph, inputs: Mapping[Value, Array], rows: int, real: torch.dtype = torch.float32) -> list[Array]:
    """Run the graph on a batch of `rows`, with floats of the type `real`. A misdeclared shape raises ValueError."""
    axes = (
        pair for value, array in inputs.items() for pair in zip(named_shape(value.shape), array.shape, strict=False)
    )
    interpreter = _Interpreter(rows, {name: size for name, size in axes if isinstance(name, str)}, real)
    return [output.numpy() for output in interpreter.run(graph, lambda node: torch.tensor(inputs[node]))]


class _Interpreter(NamedTuple):
    rows: int
    lengths: dict[str, int]
    real: torch.dtype

    def run(self, graph: Graph, given: Callable[[Value], Tensor]) -> list[Tensor]:
        nodes = topological_order([*graph.measures(), *graph.outputs])
        readers = Counter([*graph.outputs, *(arg for node in nodes for arg in node.args)])
        live: dict[Value, Any] = {}
        for node in nodes:
            args = [live[arg] for arg in node.args]
            if node.op == "loop":
                live[node] = self._loop(node, args)
            else:
                live[node] = self._checked(node, given(node) if node.op == "input" else self._compute(node, args))
            for arg in node.args:
                readers[arg] -= 1
                if not readers[arg]:
                    del live[arg]
        return [live[output] for output in graph.outputs]

    def _checked(self, node: Value, result: Tensor) -> Tensor:
        if result.shape != (shape := shape_at(node.shape, self.rows, self.lengths)):
            raise ValueError(f"{node.op} gives {list(result.shape)}, not {list(shape)}")
        return result.to(self.real if node.dtype == "float32" else getattr(torch, node.dtype))

    def _compute(self, node: Value, args: list[Any]) -> Tensor:
        if node.op == "count":
            return torch.tensor(size_at(node.attrs["size"], self.rows, self.lengths))
        if node.op == "measure":
            self.lengths[lengths_in(node.size)[0].name] = int(args[0])
        attrs = {key: self._real_sizes(attr) for key, attr in node.attrs.items()}
        if node.op in _SHAPED:
            return _SHAPED[node.op](shape_at(node.shape, self.rows, self.lengths), *args, **attrs)
        return _PLAIN[node.op](*args, **attrs)

    def _real_sizes(self, attr: Any) -> Any:
        if isinstance(attr, Window):
            return Window(*map(self._real_sizes, vars(attr).values()))
        if isinstance(attr, tuple):
            return tuple(map(self._real_sizes, attr))
        return size_at(attr, self.rows, self.lengths) if is_free(attr) else attr

    def _loop(self, node: Value, args: list[Any]) -> list[Tensor]:
        state, sequences, outside = loops.parts_of(node, args)
        body, order, stacks = node.attrs["body"], -1 if node.attrs["reverse"] else 1, []
        for slices in list(zip(*sequences, strict=True))[::order]:
            outputs = self.run(body, dict(zip(body.inputs, (*state, *slices, *outside), strict=True)).__getitem__)
            state = outputs[: len(state)]
            stacks.append(outputs[len(state) :])
        return [*state, *map(torch.stack, zip(*stacks[::order], strict=True))]


def _pad(x: Tensor, widths: Iterable[tuple[int, int]], fill: float = 0) -> Tensor:
    """Pad the last axes, one for each of `widths`. A negative width crops."""
    return F.pad(x, [width for pair in reversed(list(widths)) for width in pair], value=fill)


def _spanned(x: Tensor, windows: Windows, fill: float = 0) -> Tensor:
    return _pad(x, [(window.padding, window.overhang) for window in windows], fill)


def _sliding(name: str, windows: Windows, *args: Any, **settings: Any) -> Tensor:
    if name != "avg_pool":
        settings["dilation"] = [window.dilation for window in windows]
    return getattr(F, f"{name}{len(windows)}d")(*args, stride=[window.stride for window in windows], **settings)


def _conv_transpose(x: Tensor, weight: Tensor, windows: Windows, groups: int) -> Tensor:
    whole = _sliding("conv_transpose", windows, x, weight, groups=groups)
    padded = _pad(whole, [(0, max(-window.overhang, 0)) for window in windows])
    return _pad(padded, [(-window.padding, -max(window.overhang, 0)) for window in windows])


def _narrow(shape: tuple[int, ...], x: Tensor, axis: int, start: int, step: int) -> Tensor:
    return torch.ops.aten.slice(x, axis, start, start + (shape[axis] - 1) * step + 1, step)


_SAME = "abs add ceil cos erf exp floor less less_equal log maximum minimum mul neg pow relu round sigmoid sign sin"
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*_SAME.split(), "sqrt", "sub", "tanh", "where", "matmul")},
    **{op: getattr(torch, f"logical_{op}") for op in ("and", "not", "or")},
    **{op: partial(lambda op, x, axis: getattr(x, op)(axis), op) for op in ("cumsum", "log_softmax", "softmax")},
    "constant": lambda data: torch.tensor(data),
    "quantized": lambda levels, scale: torch.tensor(levels) * torch.tensor(scale),
    "widen": lambda *parts: torch.from_numpy(widen(*(part.numpy() for part in parts))),
    "measure": torch.arange,
    "result": lambda results, index: results[index],
    "cast": lambda x: x,
    "equal": torch.eq,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "sum": lambda x, axes: x.sum(axes, keepdim=True),
    "max": lambda x, axes: x.amax(axes, keepdim=True),
    "min": lambda x, axes: x.amin(axes, keepdim=True),
    "argmax": lambda x, axis: x.argmax(axis, keepdim=True),
    "sort_order": lambda x, axis: x.argsort(axis),
    "permute": lambda x, order: x.permute(order),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "pad": _pad,
    "gather": lambda x, index, axis: x.gather(axis, index),
    "scatter": lambda x, index, source, axis, add: (x.scatter_add if add else x.scatter)(axis, index, source),
    "add_rows": lambda x, index, rows: x.index_add(0, index, rows),
    "conv": lambda x, weight, windows, groups: _sliding("conv", windows, _spanned(x, windows), weight, groups=groups),
    "conv_input_grad": _conv_transpose,
    "max_pool": lambda x, windows: _sliding("max_pool", windows, _spanned(x, windows, -torch.inf), kernels(windows)),
    "sum_pool": lambda x, windows: (
        _sliding("avg_pool", windows, _spanned(x, windows), kernels(windows)) * taps(windows)
    ),
}

_SHAPED: dict[str, Callable[..., Tensor]] = {
    "arange": lambda shape: torch.arange(*shape),
    "reshape": lambda shape, x: x.reshape(shape),
    "expand": lambda shape, x: x.expand(shape),
    "narrow": _narrow,
    "take": lambda shape, x, index, axis: x.index_select(axis, index.flatten()).reshape(shape),
}

OPERATIONS = frozenset({"input", "count", "loop", *_PLAIN, *_SHAPED})
