"""Stand-ins for `nn.RNN`, `nn.GRU` and `nn.LSTM`, which run as loops, and for the packed sequences that they take.

The size of a packed sequence depends on the data, so a padded one with a mask stands in for it. A `PackedSequence` then
holds `[time, batch, ...]` as its `data`, and the mask `[time, batch]` as its `batch_sizes`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from exporters.ir import Value
from exporters.ir.loops import Step
from exporters.torch_internals import pack_padded_kernel, pad_packed_kernel
from exporters.tracing.cells import CELLS, Cell, Tensors
from exporters.tracing.lengths import is_symbolic
from exporters.tracing.recorder import Recorder
from exporters.tracing.stand_ins import layers_running, replacing

MAX_UNROLLED = 8
"""A sequence of a fixed length up to this is unrolled. At 12 steps a loop is already the quicker."""

_KERNELS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def recurrent_stand_ins(
    model: nn.Module, recorder: Recorder | None = None, *, trims: bool
) -> AbstractContextManager[None]:
    """Within the block, run the model's packed sequences as padded ones. A `recorder` gets long sequences as loops.

    If it `trims`, packing cuts a batch down to its longest sequence, as PyTorch does. Otherwise the batch keeps its
    length, so that what is unpacked still fits the model's masks and labels.
    """
    if not any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        return nullcontext()
    functions: dict[Any, Any] = {pack_padded_kernel: partial(_pack, recorder, trims), pad_packed_kernel: _unpack}
    functions |= {kernel: partial(_padded_kernel, recorder, mode) for mode, kernel in _KERNELS.items()}
    return replacing(functions, dict.fromkeys(_recurrent_layers(model), partial(_forward, recorder)))


def drops_out_between_layers(model: nn.Module) -> bool:
    """Whether a recurrent stack has dropout, for which packed and padded sequences use different random draws."""
    return any(layer.training and layer.dropout and layer.num_layers > 1 for layer in _recurrent_layers(model))


def _recurrent_layers(model: nn.Module) -> list[Any]:
    return layers_running(model, nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)


def _pack(recorder: Recorder | None, trims: bool, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if batch_first else x
    if trims:
        x = x.index_select(0, recorder.measure(lengths.max(), x.shape[0])) if recorder else x[: lengths.max()]
    return x, torch.arange(x.shape[0])[:, None] < lengths


def _unpack(x: Tensor, mask: Tensor, batch_first: bool, fill: float, length: int) -> tuple[Tensor, Tensor]:
    x = x.where(mask.view(*mask.shape, *[1] * (x.ndim - 2)), fill)
    x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, length - x.shape[0]), value=fill)
    return x.transpose(0, 1) if batch_first else x, mask.sum(0)


def _forward(recorder: Recorder | None, layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence):
        return type(layer).forward(layer, input, hx)
    x, weights, is_lstm = input.data, layer.all_weights, layer.mode == "LSTM"
    if hx is None:
        widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + is_lstm]
        starts = [x.new_zeros(len(weights), x.shape[1], width) for width in widths]
    else:
        hx = layer.permute_hidden(hx, input.sorted_indices)
        starts = list(hx) if is_lstm else [hx]
    stack = _Stack(layer.mode, weights, layer.bidirectional, layer.dropout * layer.training)
    x, *ends = stack.run(recorder, x, starts, input.batch_sizes)
    return input._replace(data=x), layer.permute_hidden(tuple(ends) if is_lstm else ends[0], input.unsorted_indices)


def _padded_kernel(recorder: Recorder | None, mode: str, *args: Any) -> Any:
    """Stand in for the function that a layer calls on a padded batch."""
    x, hx, flat, has_biases, layers, dropout, training, bidirectional, batch_first = args
    is_padded = isinstance(has_biases, bool)  # A packed batch brings one more argument before this one.
    if not (is_padded and recorder and _is_long(x.shape[batch_first])):
        return _KERNELS[mode](*args)
    each = len(flat) // (layers * (1 + bidirectional))
    stack = _Stack(mode, [flat[at : at + each] for at in range(0, len(flat), each)], bidirectional, dropout * training)
    x, *ends = stack.run(recorder, x.transpose(0, int(batch_first)), hx if mode == "LSTM" else [hx])
    return x.transpose(0, int(batch_first)), *ends


def _is_long(length: int) -> bool:
    return is_symbolic(length) or length > MAX_UNROLLED


class _Stack(NamedTuple):
    """The layers of a recurrent network. It has `weights` for each direction of each layer."""

    mode: str
    weights: Sequence[Sequence[Tensor]]
    bidirectional: bool
    dropout: float

    def run(self, recorder: Recorder | None, x: Tensor, starts: Tensors, mask: Tensor | None = None) -> list[Tensor]:
        """Return the outputs for `x`, which is `[time, batch, feature]`, and then the last states."""
        sides, ends, masks = 1 + self.bidirectional, [], [] if mask is None else [mask.unsqueeze(2).to(x.dtype)]
        for first in range(0, len(self.weights), sides):
            x, outputs = F.dropout(x, self.dropout, first > 0), []
            for index in range(first, first + sides):
                layer = _Layer(CELLS[self.mode], reverse=index > first, masks=masks)
                run = partial(_Loop.apply, recorder, layer) if recorder and _is_long(x.shape[0]) else layer.unrolled
                output, *end = run(x, *_Weights.of(self.weights[index]), *(start[index] for start in starts))
                outputs.append(output)
                ends.append(end)
            x = torch.cat(outputs, 2)
        return [x, *map(torch.stack, zip(*ends, strict=True))]


class _Weights(NamedTuple):
    """The parameters of one direction of one layer, or their gradients. Any of the last three may be None."""

    input: Tensor
    state: Tensor
    input_bias: Any
    state_bias: Any
    projection: Any

    @classmethod
    def of(cls, given: Tensors) -> "_Weights":
        """Name the tensors that PyTorch lists, which are only those that the layer has."""
        input_bias, state_bias = given[2:4] if len(given) > 3 else (None, None)
        return cls(given[0], given[1], input_bias, state_bias, given[-1] if len(given) % 2 else None)

    def by_gate(self, cell: Cell) -> tuple[list[Any], list[Any]]:
        """Return each gate's matrix and bias for the input, and for the state. Two biases become one where they can."""
        for_input, for_state = (list[Tensor | None]([None] * cell.gates) for _ in range(2))
        if self.input_bias is not None:
            first, second = (bias.chunk(cell.gates) for bias in (self.input_bias, self.state_bias))
            for_input = [*(self.input_bias + self.state_bias).chunk(cell.gates)[: cell.added], *first[cell.added :]]
            for_state[cell.added :] = second[cell.added :]
        return (
            [*zip(self.input.chunk(cell.gates), for_input, strict=True)],
            [*zip(self.state.chunk(cell.gates), for_state, strict=True)],
        )


def _parted(arguments: Sequence[Any]) -> tuple[Tensor, _Weights, Tensors]:
    """Part a layer's input, weights and first state, which autograd needs as one flat list."""
    x, *rest = arguments
    return x, _Weights(*rest[: len(_Weights._fields)]), rest[len(_Weights._fields) :]


class _Layer(NamedTuple):
    """One direction of one layer. Where its mask is 0, if it has one, a row is past its length and keeps its state."""

    cell: Cell
    reverse: bool
    masks: Tensors

    def prepare(self, x: Tensor, weights: _Weights) -> tuple[Step[Tensor], Tensors]:
        """Return the step, and the sequences that it runs along: the input's share of each gate, and any mask.

        A step gives its output, the hidden state before it and before any projection, and what the cell keeps.
        """
        (for_input, for_state), gates = weights.by_gate(self.cell), self.cell.gates

        def step(state: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            new, kept = self.cell.step(slices[:gates], [F.linear(state[0], *each) for each in for_state], state)
            wide = new[0]
            if weights.projection is not None:
                new = [F.linear(wide, weights.projection), *new[1:]]
            for is_real in slices[gates:]:
                new = [torch.where(is_real > 0, after, before) for after, before in zip(new, state, strict=True)]
            return new, [new[0], state[0], wide, *kept]

        x = x.contiguous()  # Only then does PyTorch add a bias within the product.
        return step, [*(F.linear(x, *each) for each in for_input), *self.masks]

    def unrolled(self, *arguments: Any) -> tuple[Tensor, ...]:
        """Return the outputs and the last state."""
        (x, weights, state), order, outputs = _parted(arguments), -1 if self.reverse else 1, []
        step, sequences = self.prepare(x, weights)
        for slices in list(zip(*(each.unbind() for each in sequences), strict=True))[::order]:
            state, _ = step(state, slices)
            outputs.append(state[0])
        return torch.stack(outputs[::order]), *state

    def step_back(self, weights: _Weights, of_new: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        """Return the gradient of the state before a step, and those of the state's shares and the new hidden state."""
        slopes, passed = list(slices), [list[Tensor]() for _ in of_new]
        if self.masks:
            is_real = slopes.pop()
            whole, of_new = of_new, [each * is_real for each in of_new]
            passed = [[each - taken] for each, taken in zip(whole, of_new, strict=True)]
        of_wide = of_new[0] if weights.projection is None else of_new[0] @ weights.projection
        of_shares, direct = self.cell.back([of_wide, *of_new[1:]], slopes)
        passed[0].append(of_shares @ weights.state)
        ways = ([*terms, *([] if more is None else [more])] for terms, more in zip(passed, direct, strict=True))
        return [reduce(torch.add, terms) for terms in ways], [of_shares, of_new[0]]


class _Loop(torch.autograd.Function):
    """`_Layer.unrolled` as a loop, and its gradient as a loop the other way (backpropagation through time)."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, layer: _Layer, *arguments: Any) -> tuple[Tensor, ...]:
        x, weights, start = _parted(arguments)
        step, sequences = layer.prepare(x, weights)
        end, (outputs, *ctx.stacks) = recorder.loop(step, start, sequences, reverse=layer.reverse)
        ctx.recorder, ctx.layer = recorder, layer
        ctx.save_for_backward(*arguments)
        ctx.set_materialize_grads(False)
        return outputs, *end

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, saved = ctx.layer, ctx.saved_tensors
        (x, weights, start), (before, wide, *kept) = _parted(saved), ctx.stacks
        grads = [
            torch.zeros_like(like) if grad is None else grad for grad, like in zip(given, [before, *start], strict=True)
        ]
        if torch.is_grad_enabled():  # A gradient that is itself differentiated needs each step on autograd's tape.
            wanted = [each for each in saved if each is not None and each.requires_grad]
            found = iter(torch.autograd.grad(layer.unrolled(*saved), wanted, grads, create_graph=True))
            return None, None, *(next(found) if each is not None and each.requires_grad else None for each in saved)

        of_outputs, of_end = given[0], grads[1:]
        if of_outputs is not None and not layer.reverse and _is_zero_until_last(ctx.recorder.value(of_outputs)):
            of_end, of_outputs = [of_end[0] + of_outputs[-1], *of_end[1:]], None

        def step(of_new: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            if of_outputs is not None:
                of_new, slices = [of_new[0] + slices[-1], *of_new[1:]], slices[:-1]
            return layer.step_back(weights, of_new, slices)

        sequences = [*layer.cell.slopes(kept), *layer.masks, *([] if of_outputs is None else [of_outputs])]
        of_start, (of_state, of_hidden) = ctx.recorder.loop(step, of_end, sequences, reverse=not layer.reverse)
        of_input = layer.cell.of_input_shares(of_state, of_hidden, kept)
        of_weights = (
            _of_matrix(of_input, x),
            _of_matrix(of_state, before),
            *(None if weights.input_bias is None else each.flatten(0, 1).sum(0) for each in (of_input, of_state)),
            None if weights.projection is None else _of_matrix(of_hidden, wide),
        )
        return None, None, of_input @ weights.input, *of_weights, *of_start


def _is_zero_until_last(steps: Value) -> bool:
    """Whether a gradient is that of `outputs[-1]`, which is all that most classifiers read."""
    source, axis = (steps.args[0], steps.attrs["order"][0]) if steps.op == "permute" else (steps, 0)
    return source.op == "pad" and source.attrs["fill"] == 0 and source.attrs["widths"][axis] == (steps.shape[0] - 1, 0)


def _of_matrix(of_outputs: Tensor, inputs: Tensor) -> Tensor:
    """Return a matrix's gradient over every step and row, as one product."""
    return of_outputs.flatten(0, 1).t() @ inputs.flatten(0, 1)
