"""The form of an update: its layout as one vector, its norms, and the checks that it passes before it joins a sum.

As one vector, an update takes a few calls to check and add however many tensors it has. The checks come first, since
nothing can be taken back out of a sum. An update that has embedding tables stays a set of named tensors, with each
table by row (`device_runtime/rows.py`), so that it costs what its rows cost.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from device_runtime.privacy.mechanism import clip
from device_runtime.rows import Rows, indices_key, rows_of, values_in, with_whole_tables
from device_runtime.specs import Weight
from device_runtime.tensors import Array, Tensors, VectorLayout, flatten, is_finite

VECTOR = "vector"
"""The only name in an update that is laid out as one vector, and in a served round's sum."""

MAX_EXAMPLES = 10**9


class Norms(NamedTuple):
    """The L2 norms of an update. Buffers are measured apart, since a running variance is in the data's own units."""

    weights: float
    buffers: float


def end_to_end(update: Tensors) -> Array:
    return flatten(update[name] for name in sorted(update))


class UpdateLayout(VectorLayout):
    """The uploaded tensors end to end in order of name, which is how the safetensors library writes them."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        uploaded = [spec for spec in weights if spec.is_uploaded]
        super().__init__(dict(sorted((spec.name, spec.shape) for spec in uploaded)))
        self._buffers = {spec.name for spec in uploaded if spec.kind == "buffer"}
        self.tables = [spec.name for spec in uploaded if spec.by_row]
        self.header = {
            name: {"dtype": "F32", "shape": list(self.shapes[name]), "data_offsets": [4 * span.start, 4 * span.stop]}
            for name, span in self.spans.items()
        }
        """The header of a safetensors file whose data is that vector."""

    def uploaded(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.shapes}

    def by_row(self, update: Tensors) -> Tensors:
        """Return a valid update with each table by row, which is the only form in which a sum takes one."""
        for name in self.tables:
            if not rows_of(update, name):
                update = update | Rows.of(update[name]).named(name)
        return update

    def vector(self, update: Tensors) -> Array:
        return end_to_end(with_whole_tables(update, self.shapes))

    def named(self, update: Tensors) -> Tensors:
        return self.split(update[VECTOR]) if update.keys() == {VECTOR} else update

    def stored(self, totals: Tensors) -> Iterator[Array]:
        """Yield a served round's sum as vectors to store. A table begins with its count of rows and their indices."""
        for name in self.shapes if self.tables else totals:
            if rows := rows_of(totals, name):
                yield np.concatenate([[len(rows.indices)], rows.indices], dtype=np.float64)
            yield totals[name].reshape(-1)

    def sums_from(self, stored: Array) -> Iterator[Tensors]:
        """Yield each sum that is in `stored`, as views."""
        if not self.tables:
            yield from ({VECTOR: vector} for vector in stored.reshape(-1, self.size))
            return
        while stored.size:
            totals: Tensors = {}
            for name, shape in self.shapes.items():
                if name in self.tables:
                    _, indices, stored = np.split(stored, [1, 1 + int(stored[0])])
                    totals[indices_key(name)], shape = indices.astype(np.int64), (len(indices), *shape[1:])
                values, stored = np.split(stored, [math.prod(shape)])
                totals[name] = values.reshape(shape)
            yield totals

    def weights_and_buffers(self, update: Tensors) -> tuple[Tensors, Tensors]:
        """Split an update, which may be laid out as one vector, into its trained weights and its buffers."""
        if not self._buffers:
            return update, {}
        tensors = self.named(update)
        weights = {name: tensor for name, tensor in tensors.items() if name not in self._buffers}
        return weights, {name: tensor for name, tensor in tensors.items() if name in self._buffers}

    def norms(self, update: Tensors) -> Norms:
        weights, buffers = self.weights_and_buffers(values_in(update) if self.tables else update)
        return Norms(_norm(weights), _norm(buffers) if buffers else 0.0)


def bounded(update: Tensors, norm: float | None, buffer_layout: UpdateLayout | None) -> Tensors:
    """Return `update` clipped to `norm`, leaving alone the buffers of `buffer_layout`.

    A running variance is in the data's own units, so under one bound it would shrink the weights' update to nothing.
    """
    if norm is None:
        return update
    weights, buffers = buffer_layout.weights_and_buffers(update) if buffer_layout else (update, {})
    clipped = clip(values_in(weights), norm) | buffers
    return update | clipped if clipped.keys() <= update.keys() else {VECTOR: end_to_end(clipped)}


class InvalidUpdate(Exception):
    """An update is at fault. Its device is counted as failed, and the round goes on."""


class Validator:
    def __init__(self, weights: Sequence[Weight]) -> None:
        self._layout = UpdateLayout(weights)
        self._expected = {spec.name: (spec.shape, np.dtype(spec.dtype)) for spec in weights if spec.is_uploaded}

    def check(self, update: Tensors, examples: int | None) -> Norms:
        """Return the norms of a valid update, which come from the same pass over its values, or raise InvalidUpdate."""
        if examples is not None and examples > MAX_EXAMPLES:
            raise InvalidUpdate(f"its update claims more than the limit of {MAX_EXAMPLES:,} examples")
        if missing := self._expected.keys() - update.keys():
            raise InvalidUpdate(f"its update lacks {min(missing)!r}")
        if strays := update.keys() - self._expected.keys() - set(map(indices_key, self._layout.tables)):
            raise InvalidUpdate(f"its update has {min(strays)!r:.80}, which the model does not train")
        for name, (shape, dtype) in self._expected.items():
            tensor = update[name]
            if self._layout.tables and (rows := rows_of(update, name)):
                if problem := rows.misfit(shape):
                    raise InvalidUpdate(f"its update to {name!r} {problem}")
            elif (tensor.shape, tensor.dtype) != (shape, dtype):
                raise InvalidUpdate(
                    f"its update to {name!r} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}"
                )
        norms = self._layout.norms(update)
        if not math.isfinite(sum(norms)):  # A value is not finite, or else large values have overflowed the norm.
            for name in self._expected:
                if not is_finite(update[name]):
                    raise InvalidUpdate(f"its update to {name!r} holds NaN or infinity")
        return norms


def _norm(tensors: Tensors) -> float:
    return math.sqrt(sum([float(np.vdot(tensor, tensor)) for tensor in tensors.values()]))
