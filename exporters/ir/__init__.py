"""The compiler's intermediate representation: a few dozen pure operations on tensors of floats, integers and booleans.

Tracing translates PyTorch's many operators into these once, so that a back end has few to implement.
"""

# ruff: noqa: F401
from exporters.ir.batch import BATCH, is_batched
from exporters.ir.graph import Graph
from exporters.ir.lengths import is_free
from exporters.ir.value import (
    DType,
    Operand,
    Shape,
    Value,
    add_rows,
    along,
    arange,
    argmax,
    cast,
    concat,
    constant,
    constant_array,
    constant_scalar,
    elementwise,
    expand,
    full,
    gather,
    inverse,
    matmul,
    mean,
    measure,
    move_axis,
    narrow,
    number,
    pad,
    permute,
    placeholder,
    promote,
    quantized,
    reduce,
    reshape,
    resized,
    scan,
    scatter,
    select,
    sort_order,
    spread,
    stack,
    take,
    total,
    transpose,
    unsqueeze,
    where,
    widen,
    with_rank,
)
