"""Packed sequences, whose size depends on the data, as padded ones with a mask.

A `PackedSequence` then holds `[time, batch, ...]` as its `data`, and the mask `[time, batch]` as its `batch_sizes`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from exporters.errors import Unsupported
from exporters.tracing.stand_ins import replacing

_CELLS: dict[str, Any] = {
    "LSTM": torch.lstm_cell,
    "GRU": torch.gru_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}


def padded(model: nn.Module) -> AbstractContextManager[None]:
    layers = _recurrent(model)
    functions: dict[Any, Any] = {torch._pack_padded_sequence: _pack, torch._pad_packed_sequence: _unpack}
    return replacing(functions, dict.fromkeys(layers, _forward)) if layers else nullcontext()


def drops_out_between_layers(model: nn.Module) -> bool:
    """If so, packed sequences use other random draws than padded ones."""
    return any(layer.training and layer.dropout and layer.num_layers > 1 for layer in _recurrent(model))


def _recurrent(model: nn.Module) -> list[Any]:
    forwards = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
    return [layer for layer in model.modules() if type(layer).forward in forwards]


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    return x, torch.arange(len(x))[:, None] < lengths


def _unpack(x: Tensor, mask: Tensor, batch_first: bool, fill: float, length: int) -> tuple[Tensor, Tensor]:
    x = x.where(mask.view(*mask.shape, *[1] * (x.ndim - 2)), fill)
    x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, length - len(x)), value=fill)
    return x.transpose(0, 1) if batch_first else x, mask.sum(0)


def _forward(layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence):
        return type(layer).forward(layer, input, hx)
    if layer.proj_size:
        raise Unsupported("it has a packed sequence and proj_size", "run the padded batch, or project afterwards")
    x, sides = input.data, 1 + layer.bidirectional
    if hx is None:
        starts = [x.new_zeros(layer.num_layers * sides, x.shape[1], layer.hidden_size)] * (1 + (layer.mode == "LSTM"))
    else:
        hx = layer.permute_hidden(hx, input.sorted_indices)
        starts = list(hx) if layer.mode == "LSTM" else [hx]
    weights, ends = layer.all_weights, []
    for depth in range(layer.num_layers):
        x, outputs = F.dropout(x, layer.dropout, layer.training and depth > 0), []
        for index in range(depth * sides, (depth + 1) * sides):
            state = [start[index] for start in starts]
            output, end = _sweep(layer.mode, x, input.batch_sizes, state, weights[index], index % sides == 1)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2)
    hidden = tuple(map(torch.stack, zip(*ends, strict=True)))
    last = layer.permute_hidden(hidden if layer.mode == "LSTM" else hidden[0], input.unsorted_indices)
    return input._replace(data=x), last


def _sweep(
    mode: str, x: Tensor, mask: Tensor, state: list[Tensor], weights: list[Tensor], backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. Past its own length, a row keeps its state."""
    order, outputs = -1 if backwards else 1, []
    for step, is_real in list(zip(x.unbind(), mask.unsqueeze(2).unbind(), strict=True))[::order]:
        new = _CELLS[mode](step, state, *weights) if mode == "LSTM" else [_CELLS[mode](step, state[0], *weights)]
        state = [torch.where(is_real, after, before) for after, before in zip(new, state, strict=True)]
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state
