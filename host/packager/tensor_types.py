"""Refusing weights that another library has quantised, whose values and gradients only its own kernels know."""

import torch
from torch import Tensor, nn

from exporters.errors import CompileError
from exporters.torch_internals import own_tensors

_STATE_OF_BITSANDBYTES = ("quant_state", "SCB")


def refuse_quantised(model: nn.Module) -> None:
    for place, layer in model.named_modules():
        for attribute, value in (own_tensors(layer) | vars(layer)).items():
            if kind := _quantised_kind(value):
                name = f"{place}.{attribute}".removeprefix(".").replace("._packed_params", "")
                raise CompileError(
                    f"{name!r} is {kind}, which no program can compute with; let `build` return the model with plain "
                    "float weights, as it was before it was quantised, and set `model.frozen_dtype: int8` or int4 to "
                    "store its frozen layers in fewer bits"
                )


def _quantised_kind(value: object) -> str | None:
    """Describe what a layer holds, if it is a weight in some library's own form."""
    if isinstance(value, torch.ScriptObject) and hasattr(value, "unpack"):
        return "packed for torch.ao's quantised kernels"
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    kind = type(value)
    if kind not in (Tensor, nn.Parameter):
        wraps_others = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wraps_others or not value.is_floating_point() or any(hasattr(value, key) for key in _STATE_OF_BITSANDBYTES):
            return f"a tensor of {kind.__module__.partition('.')[0]}'s own type {kind.__name__}"
    if value.is_quantized or (value.is_floating_point() and value.itemsize == 1):
        return f"a tensor of {value.dtype}"
    return None
