"""All that we need of a runtime."""

from collections.abc import Sequence
from typing import Protocol

from device_runtime.tensors import Array


class Session(Protocol):
    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """A program's outputs, in order, for its inputs, in order. They are the caller's to keep."""
