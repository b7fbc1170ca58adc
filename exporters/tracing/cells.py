"""One step of each kind of recurrent cell, and its gradient.

An engine spends as long on starting a small operation as on doing it, so a step has as few as it can. Each gate has a
product of its own, which needs no splitting afterwards. The gradient of a step is linear in that of its new state, so
its coefficients, the `slopes`, are found for all steps at once and outside the loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


class Cell(ABC):
    """A state is the hidden state, and for an LSTM the cell state too. Gates are in PyTorch's order."""

    gates: int
    added: int
    """In this many of the first gates, the state's share is only added to the input's."""

    @abstractmethod
    def step(self, from_input: Tensors, from_state: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Return the next state, given each gate's two shares, and the values to keep for `slopes`."""

    @abstractmethod
    def slopes(self, kept: Tensors) -> Tensors:
        """Return the coefficients that `back` reads, from the stacks of what the steps kept."""

    @abstractmethod
    def back(self, of_new: Tensors, slopes: Tensors) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Return the gradient of the state's shares, side by side, and what reaches the state by other ways."""

    def of_input_shares(self, of_state_shares: Tensor, of_hidden: Tensor, kept: Tensors) -> Tensor:
        """Return the gradient of the input's shares at every step."""
        return of_state_shares


class Elman(Cell):
    gates = added = 1

    def __init__(self, *, is_relu: bool) -> None:
        self._is_relu = is_relu

    def step(self, from_input: Tensors, from_state: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        hidden = (torch.relu if self._is_relu else torch.tanh)(from_input[0] + from_state[0])
        return [hidden], [hidden]

    def slopes(self, kept: Tensors) -> Tensors:
        (hidden,) = kept
        return [(hidden > 0).to(hidden.dtype) if self._is_relu else 1 - hidden * hidden]

    def back(self, of_new: Tensors, slopes: Tensors) -> tuple[Tensor, Sequence[Tensor | None]]:
        return of_new[0] * slopes[0], [None]


class Lstm(Cell):
    gates = added = 4

    def step(self, from_input: Tensors, from_state: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        admit, keep, candidate, show = map(torch.add, from_input, from_state)
        admit, keep, candidate, show = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), show.sigmoid()
        admitted, remembered = admit * candidate, keep * state[1]
        memory = admitted + remembered
        squashed = memory.tanh()
        hidden = show * squashed
        return [hidden, memory], [admit, keep, candidate, show, admitted, remembered, squashed, hidden]

    def slopes(self, kept: Tensors) -> Tensors:
        admit, keep, candidate, show, admitted, remembered, squashed, hidden = kept
        of_memory = [admitted - admitted * admit, remembered - remembered * keep, admit - admitted * candidate]
        return [torch.cat([*of_memory, hidden - hidden * show], -1), show - hidden * squashed, keep]

    def back(self, of_new: Tensors, slopes: Tensors) -> tuple[Tensor, Sequence[Tensor | None]]:
        by_gates, by_memory, keep = slopes
        of_memory = of_new[1] + of_new[0] * by_memory
        return torch.cat([of_memory] * 3 + [of_new[0]], -1) * by_gates, [None, of_memory * keep]


class Gru(Cell):
    gates, added = 3, 2

    def step(self, from_input: Tensors, from_state: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        reset, keep = ((from_input[gate] + from_state[gate]).sigmoid() for gate in range(2))
        recalled = reset * from_state[2]
        candidate = (from_input[2] + recalled).tanh()
        held = keep * (state[0] - candidate)
        return [candidate + held], [reset, keep, recalled, candidate, held]

    def slopes(self, kept: Tensors) -> Tensors:
        reset, keep, recalled, _, held = kept
        by_candidate = self._by_candidate(kept)
        by_share = by_candidate * reset
        return [torch.cat([(by_candidate - by_share) * recalled, held * (1 - keep), by_share], -1), keep]

    def back(self, of_new: Tensors, slopes: Tensors) -> tuple[Tensor, Sequence[Tensor | None]]:
        return torch.cat([of_new[0]] * 3, -1) * slopes[0], [of_new[0] * slopes[1]]

    def of_input_shares(self, of_state_shares: Tensor, of_hidden: Tensor, kept: Tensors) -> Tensor:
        return torch.cat([of_state_shares[..., : 2 * of_hidden.shape[-1]], of_hidden * self._by_candidate(kept)], -1)

    @staticmethod
    def _by_candidate(kept: Tensors) -> Tensor:
        _, keep, _, candidate, _ = kept
        return (1 - keep) * (1 - candidate * candidate)


CELLS = {"LSTM": Lstm(), "GRU": Gru(), "RNN_TANH": Elman(is_relu=False), "RNN_RELU": Elman(is_relu=True)}
"""Each cell, by the `mode` of PyTorch's layer."""
