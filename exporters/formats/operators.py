"""What a runtime must be built with to run a program, read off the program itself."""

from collections.abc import Iterable, Iterator

from flatbuffers.table import Table

_PLANS, _OPERATORS, _DELEGATES = 1, 6, 7  # Field numbers in ExecuTorch's program.fbs.


def list_operators(engine: str, programs: Iterable[bytes]) -> dict[str, tuple[str, ...]]:
    """Names as the runtime's own build takes them, by group."""
    read = {"onnx": _of_onnx, "executorch": _of_executorch}[engine]
    used = sorted({pair for program in programs for pair in read(program)})
    return {group: tuple(name for of, name in used if of == group) for group, _ in used}


def _of_onnx(program: bytes) -> Iterator[tuple[str, str]]:
    """A group is a domain and its opset, as they begin a line of ONNX Runtime's `--include_ops_by_config`."""
    import onnx

    model = onnx.load_model_from_string(program)
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    return ((f"{node.domain or 'ai.onnx'};{opsets[node.domain]}", node.op_type) for node in model.graph.node)


def _of_executorch(program: bytes) -> Iterator[tuple[str, str]]:
    """The kernels for a selective build, and the delegates to link. ExecuTorch's own reader takes seconds to import."""
    root = Table(program, int.from_bytes(program[:4], "little"))
    for plan in _tables(root, _PLANS):
        for operator in _tables(plan, _OPERATORS):
            yield "kernels", ".".join(filter(None, (_text(operator, 0), _text(operator, 1))))
        yield from (("delegates", _text(delegate, 0)) for delegate in _tables(plan, _DELEGATES))


def _tables(parent: Table, field: int) -> list[Table]:
    offset = parent.Offset(4 + 2 * field)
    places = (parent.Vector(offset) + 4 * index for index in range(parent.VectorLen(offset) if offset else 0))
    return [Table(parent.Bytes, parent.Indirect(place)) for place in places]


def _text(table: Table, field: int) -> str:
    return table.String(table.Pos + offset).decode() if (offset := table.Offset(4 + 2 * field)) else ""
