"""Running a user's module in isolation: on a copy, with seeded generators, and without fused kernels."""

import copy
import random
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from exporters.errors import CompileError
from exporters.torch_internals import can_share, lazy_clone, without_checkpoints, without_compile

_Module = TypeVar("_Module", bound=nn.Module)
_TABLES = (dict, OrderedDict, set)


def copy_module(module: _Module) -> _Module:
    """Copy a module. Where it can, a parameter shares its memory with the original until either is written to."""
    # Layers such as weight_norm's hold a computed tensor, which deepcopy refuses; they compute it again when run.
    held = [value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
    copies: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in held}
    # Each layer has a dozen empty tables of hooks, on which deepcopy would spend most of its time.
    tables = (value for layer in module.modules() for value in vars(layer).values() if type(value) in _TABLES)
    copies |= {id(table): type(table)() for table in tables if not table}
    for buffer in module.buffers():  # deepcopy also refuses the buffers of a lazy layer.
        if isinstance(buffer, nn.UninitializedBuffer):
            copies[id(buffer)] = nn.UninitializedBuffer()
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            copies[id(parameter)] = copy_on_write(parameter)
    try:
        return copy.deepcopy(module, copies)
    except Exception as error:
        raise CompileError(
            f"{type(module).__name__} cannot be copied ({error}); keep files, locks and the like out of it"
        ) from error


def copy_on_write(parameter: nn.Parameter) -> nn.Parameter:
    values = parameter.detach()
    return nn.Parameter(lazy_clone(values) if can_share(values) else values.clone(), parameter.requires_grad)


def keep_in_eval_mode(layer: nn.Module) -> None:
    """Make `train()` pass over this layer, though not over its children."""
    layer.train = partial(_train_its_children, layer)  # type: ignore[method-assign]


def _train_its_children(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    layer.training = False
    return layer


@contextmanager
def preserving_attributes(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Undo whatever the layers assign to their plain attributes within the block."""
    saved = [(vars(layer), dict(vars(layer))) for layer in layers]
    yield
    for attributes, before in saved:
        attributes.clear()
        attributes.update(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU within the block, and restore them afterwards."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Keep PyTorch from using fused kernels, which have no tracing rules and draw their own random numbers."""
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            without_checkpoints(),
            without_compile(),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)


class Intercepting(TorchFunctionMode):
    """A context in which each call of a torch function goes to `handle(function, args, kwargs)` instead."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
