"""What a node costs in memory, and whether it is worth passing from one stage to another."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import get_args

import numpy as np

from device_runtime.specs import NarrowDType
from exporters.ir import Value
from exporters.ir.batch import size_at
from exporters.ir.spatial import taps
from exporters.ir.value import ELEMENTWISE

VIEWS = frozenset({"expand", "permute", "reshape"})
PRODUCTS = frozenset({"conv", "conv_input_grad", "conv_weight_grad", "loop", "matmul", "result"})
"""The operations in which a step spends nearly all of its time."""

_MAX_PATCH_BYTES = 16_000_000  # A back end unfolds larger convolutions a part at a time.


def bytes_of(value: Value, rows: int) -> int:
    """Return the memory that a node adds in a batch of so many `rows`, at the longest lengths."""
    return 0 if value.op in ("expand", "reshape") else _bytes(value.shape, value.dtype, rows)


@lru_cache(maxsize=4096)
def _bytes(shape: tuple[int, ...], dtype: str, rows: int) -> int:
    return size_at(math.prod(shape), rows) * np.dtype(dtype).itemsize


def redone(nodes: Sequence[Value], data: Collection[Value]) -> set[Value]:
    """Return the nodes that each stage computes for itself, since they take more room than time.

    They are views, comparisons, and all that needs neither a product nor the inputs in `data`. That covers the widening
    of a stored weight, and the mask that dropout makes of its draws.
    """
    found: set[Value] = set()
    varying = set(data)
    for node in nodes:
        if node.op in PRODUCTS or not varying.isdisjoint(node.args):
            varying.add(node)
        is_light = node.op in VIEWS or (node.op in ELEMENTWISE and node.dtype == "bool")
        is_light = is_light or node.dtype in get_args(NarrowDType)  # No slot carries these.
        if node.op != "input" and (is_light or node not in varying):
            found.add(node)
    return found


def working_bytes(nodes: Sequence[Value], results: Collection[Value], rows: int) -> int:
    """Estimate the most memory that the `nodes` of one stage hold at once. Its `results` stay to the end."""
    owners: dict[Value, Value] = {}
    last_reads: dict[Value, int] = {}
    for time, node in enumerate(nodes):
        is_view = node.op in VIEWS and (node.op != "permute" or not node.is_batched)  # A product turns its own matrix.
        owners[node] = owners.get(node.args[0], node.args[0]) if is_view else node
        last_reads |= {owners[arg]: time for arg in node.args if arg in owners}
    last_reads |= {owners[result]: len(nodes) for result in results if result in owners}
    freed = [0] * (len(nodes) + 1)
    live = peak = 0
    for time, node in enumerate(nodes):
        size = bytes_of(node, rows) if owners[node] is node else 0
        freed[last_reads.get(node, time)] += size
        live += size
        peak = max(peak, live + _scratch(node, rows))
        live -= freed[time]
    return peak


def _scratch(node: Value, rows: int) -> int:
    """Estimate what an operation needs while it runs, beside its arguments and its result."""
    if "windows" in node.attrs:
        largest = max(_bytes(each.shape, each.dtype, rows) for each in (node, *node.args))
        return largest + min(largest * taps(node.attrs["windows"]), _MAX_PATCH_BYTES)
    return bytes_of(node, rows) if node.op == "widen" else 0
