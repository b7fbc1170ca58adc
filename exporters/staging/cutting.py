"""Putting a forward pass in order, and cutting it into segments where the least memory is in use."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from exporters.ir import Value


def forward_order(nodes: Sequence[Value], ends: Iterable[Value]) -> list[Value]:
    """Return those of a graph's `nodes` that the `ends` need, with one end finished before the next is begun.

    The deepest argument of a node comes first, so that a side branch is computed just before it is read. A loop's
    results follow it at once, since no stage can pass a loop on.
    """
    depths: dict[Value, int] = {}
    results: dict[Value, list[Value]] = {}
    for node in nodes:
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
        if node.op == "result":
            results.setdefault(node.args[0], []).append(node)
    done: dict[Value, None] = {}
    stack = [(end, False) for end in reversed(list(ends))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done |= dict.fromkeys([node, *results.get(node, ())])
        elif node not in done:
            stack += [(node, True), *((arg, False) for arg in sorted(node.args, key=depths.__getitem__))]
    return list(done)


def crossing_bytes(
    order: Sequence[Value], sources: Mapping[Value, Iterable[Value]], sizes: Mapping[Value, int]
) -> list[float]:
    """Return, for each node but the last, the size of all that is made by then and read afterwards."""
    places = {node: place for place, node in enumerate(order)}
    last_reads = {source: places[node] for node in order for source in sources[node] if source in places}
    changes = [0] * len(order)
    for source, last in last_reads.items():
        changes[places[source]] += sizes[source]
        changes[last] -= sizes[source]
    crossing = zip(accumulate(changes), order[1:], strict=False)
    return [float("inf") if following.op == "result" else size for size, following in crossing]


def segments(costs: Sequence[int], crossing: Sequence[float], limit: int) -> list[range]:
    """Part a sequence of nodes into runs whose `costs` come to no more than `limit`, where single nodes allow that.

    Every node begins as a run of its own, and the dearest cuts are closed first. That choice depends only on a cut's
    surroundings, so a model's identical blocks are cut alike.
    """
    totals = [0, *accumulate(costs)]
    first_of, last_of = list(range(len(costs))), list(range(len(costs)))  # Each is kept right at a run's other end.
    cuts = []
    for cut in sorted(range(len(crossing)), key=lambda cut: -crossing[cut]):
        first, last = first_of[cut], last_of[cut + 1]
        if totals[last + 1] - totals[first] <= limit or crossing[cut] == float("inf"):
            first_of[last], last_of[first] = first, last
        else:
            cuts.append(cut + 1)
    return [range(*ends) for ends in pairwise([0, *sorted(cuts), len(costs)])]
