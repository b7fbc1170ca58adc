"""Every private name of torch that the source uses, under a plain name, with the reason that it is needed.

Torch may change any of these in any release, so this is the file to review on an upgrade, and the only one that asks
which release is installed. Ruff refuses private imports and attributes everywhere else. ATen operators, some of whose
names begin with an underscore, are not listed here: the tables of `tracing/rules`, `models/writes.py` and the
ExecuTorch back end name those.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import sympy
import torch
from torch import Tensor, _decomp, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

READS_LEGACY_FILES = _RELEASE < (2, 16)
"""Whether `torch.load` with `weights_only` takes the format that `torch.save` wrote before 1.6, which is not a zip."""

# Watching operators as they run.
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
unset_fake_temporarily = fake_tensor.unset_fake_temporarily
"""A model is traced on fake tensors, which have shapes and no data."""

decomposition_table = _decomp.decomposition_table
"""Torch's own definitions of operators in terms of simpler ones, which serve wherever there is no rule."""

tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
"""These walk the nested lists and dicts in which an operator's arguments come."""

suspend_dispatch_modes = _python_dispatch._disable_current_modes
"""Within this context, a rule can run real PyTorch in the middle of a trace."""

pack_padded_kernel, pad_packed_kernel = torch._pack_padded_sequence, torch._pad_packed_sequence
"""A function mode sees these, and not the public functions of `torch.nn.utils.rnn` that call them."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A context that sees every ATen operator below autograd, and so sees the backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its whole compiler, for a second, only to disable it here.


@contextmanager
def real_tensors() -> Iterator[None]:
    """Run on real tensors in the middle of a trace, unseen by any mode or tensor subclass."""
    with unset_fake_temporarily(), torch._C._DisableTorchDispatch():
        yield


def symbolic_integer(environment: Any, example: int) -> torch.SymInt:
    """Make a symbolic size in a `ShapeEnv`. The public way imports torch's whole compiler, only to name its source."""
    symbol = sympy.Symbol(f"s{len(environment.var_to_range)}", positive=True, integer=True)
    environment.var_to_range[symbol] = ValueRanges(2, int_oo)  # Torch treats no symbolic size as one that broadcasts.
    return torch.SymInt(SymNode(symbol, environment, int, example))


@contextmanager
def symbolic_shape_functions() -> Iterator[None]:
    """Work out results' shapes in Python, since some of the C++ that does so takes no symbolic sizes."""
    with enable_python_dispatcher(), patch.object(fake_tensor.log, "disabled", True):  # It logs each error it raises.
        yield


def schema_arguments(operator: Any) -> list[Any]:
    """Return an operator's declared arguments, which say which tensors it writes to."""
    return operator._schema.arguments


def latest_autograd_node() -> int:
    """Return the number of the node that the forward pass made last, so that its source line can be noted."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """Return the number of the node that the backward pass is running, or None outside the backward pass."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


# Switching off what a trace cannot follow.


def without_compile() -> AbstractContextManager[Any]:
    """Run any `torch.compile` eagerly. There can be none unless torch's compiler, which is slow to load, is loaded."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def without_checkpoints() -> AbstractContextManager[Any]:
    """Make `checkpoint` a plain call. It would otherwise rerun its layers on the module's own weights and new draws."""

    def around_forward(*_: Any, **__: Any) -> Iterator[None]:
        yield  # Torch throws the forward pass's errors into this, so it must be a generator.

    name = "_checkpoint_without_reentrant_generator" + ("_impl" if _RELEASE >= (2, 14) else "")
    reentrant = SimpleNamespace(apply=lambda function, _, *args: function(*args))
    stand_ins: dict[str, Any] = {"CheckpointFunction": reentrant, name: around_forward}
    return patch.multiple(checkpoint, **stand_ins)


def without_causal_detection() -> AbstractContextManager[Any]:
    """Keep a transformer from reading its mask in Python to see if it is causal. It applies the mask all the same."""
    return patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, is_causal, *__: bool(is_causal))


# Tensors.


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place, which shows a write without comparing any values."""
    return tensor._version


def lazy_clone(tensor: Tensor) -> Tensor:
    """Return a copy that shares its memory until either is written to, so that copying a large model costs little."""
    return tensor._lazy_clone()


def array_of(tensor: Tensor) -> np.ndarray:
    """Return a CPU tensor's values as a read-only array. `numpy()` would first copy memory that a lazy clone shares."""
    if not (can_share(tensor := tensor.detach()) and tensor.is_contiguous()):
        return tensor.numpy()
    held = lazy_clone(tensor)  # The array keeps this, and so its memory, however the tensor is written to later.
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    address = held.const_data_ptr()  # type: ignore[attr-defined]
    interface = {"version": 3, "shape": tuple(held.shape), "typestr": dtype.str, "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, held=held))


def can_share(tensor: Tensor) -> bool:
    """Whether a tensor fills memory that torch allocated, and to which no NumPy array points, as a lazy clone needs."""
    if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.numel()):
        return False
    return tensor.untyped_storage().resizable() and tensor.untyped_storage().nbytes() == tensor.nbytes


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, and that a write to this one changes too."""
    return tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook is registered on the tensor's gradient. A copy of the tensor would silently lose it."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# Modules.

# Users subclass these bases directly, so a list of torch's public subclasses would miss their layers.
BatchNormBase, NormBase = nn.modules.batchnorm._BatchNorm, nn.modules.batchnorm._NormBase
ConvolutionBase = nn.modules.conv._ConvNd

LossBase = nn.modules.loss._Loss
"""This alone tells torch's losses from its layers, since `AdaptiveLogSoftmaxWithLoss` is a layer."""

MODULE_CALL = "_call_impl"
"""The name of the frame in which a module is called, by which a traceback shows the layer that was running."""

MISSING_FORWARD = "_forward_unimplemented"
"""The name of the `forward` of a module that defines none."""

EMBEDDING_WEIGHT = "_weight"
"""The argument by which `Embedding.from_pretrained` gives the constructor its weights."""

REGISTRIES = ("_buffers", "_modules", "_parameters", "_non_persistent_buffers_set")
"""The attributes in which a module keeps its children and its tensors."""


def using_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Swap `tensors` into a module. The public `functional_call` does so only for one call of `forward`."""
    return _reparametrize_module(module, tensors, tie_weights=True)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's children by name. The public `named_children` leaves out one that appears a second time."""
    return module._modules


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own parameters and buffers, without going through methods that a subclass may override."""
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def buffer_registry(owner: object) -> dict[str, Any]:
    """Return the dict that holds an object's buffers, in which one can be replaced by something that is no tensor."""
    return vars(owner).get("_buffers", {})


def set_persistent(layer: nn.Module, attribute: str, is_persistent: bool) -> None:
    """Put a buffer into the `state_dict`, or take it out, without running the hooks that registering it again would."""
    excluded = layer._non_persistent_buffers_set
    (excluded.discard if is_persistent else excluded.add)(attribute)


def recurrent_weight_names(layer: nn.RNNBase) -> set[str]:
    """Return the names of the weights that a recurrent layer was built with, to tell whether it has gained others."""
    return set(layer._flat_weights_names)


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """Remove a hook by its function. The public handle would not follow the module into a copy."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
