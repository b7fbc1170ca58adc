"""Classifying a model's tensors: which are frozen, which a forward pass writes to, and which a device may upload.

Normalisation statistics and quantisation ranges are uploaded by default, unless noise would wreck them. Any other
tensor that is written from the examples may hold them as they are, so the job must list it in `model.local` or
`model.shared`.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import filter as matching_glob
from typing import NamedTuple

import torch
from torch import Tensor, nn

from device_runtime.tensors import LOSS_PREFIX, matching
from exporters.errors import CompileError
from exporters.models.isolation import keep_in_eval_mode
from exporters.models.step import BoundModel, TrainStep
from exporters.models.writes import QUANTISATION, WriteTracker, are_equal
from exporters.torch_internals import NormBase, set_persistent
from host.packager import probe
from host.packager.rounding import SMALL_INTEGERS

logger = logging.getLogger(__name__)

FIX_RANGES = (
    "run some typical inputs through the model in `build`, and then call "
    "model.apply(torch.ao.quantization.disable_observer)"
)

_MAX_CONSTANT = 1 << 18
"""An unwritten buffer of up to this many elements, such as the mask of 512 tokens, compiles to a constant."""
_MAX_CONSTANT_CODES = 1 << 10

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def freeze(step: TrainStep, globs: Sequence[str]) -> None:
    """Apply `model.frozen`. A parameter gets no gradient, and a layer with frozen statistics stays in eval mode."""
    network = step.network
    tensors = network.state_dict()
    frozen = matching(globs, tensors, "model.frozen", CompileError)
    frozen |= {name for name, aliases in network.aliases().items() if frozen.intersection(aliases)}
    for name in frozen:
        if isinstance(tensors[name], nn.Parameter):
            tensors[name].requires_grad_(False)
    if not any(tensor.requires_grad for tensor in tensors.values()):
        raise CompileError("model.frozen leaves nothing to train; narrow it")
    written = frozen & _survey(step).written
    for name in written:
        keep_in_eval_mode(_owner(network, name))
    if written and (still_changing := written & _survey(step).written):
        name = min(still_changing)
        fix = FIX_RANGES if is_range(network, name) else "write to it only `if self.training`"
        raise CompileError(
            f"model.frozen: the model writes to {name!r} even in evaluation mode; {fix}, or leave it out"
        )


class WriteSurvey(NamedTuple):
    """What some probe steps wrote to. The names are of parameters and buffers, in the `state_dict` or not."""

    written: set[str]
    from_data: set[str]
    statistics: set[str]
    still_changing: set[str]
    """The buffers that even the last step changed, which a cache would not be."""
    after: dict[str, Tensor]


def _survey(step: TrainStep, private: Collection[str] = ()) -> WriteSurvey:
    """Find what a step writes to. The `private` tensors stay on a device, and so count as its data."""
    start, trial, writes = step.network.all_tensors(), step.copy(), WriteTracker()
    first = trial.network.all_tensors()
    writes.taint(first[name] for name in private)
    steps, reached = 0, None
    # Data can pass from one buffer to the next with each step, so go on until it gets no further.
    while reached != (reached := _reached(writes, trial.network)) or steps < 2:
        before = {name: tensor.clone() for name, tensor in trial.network.buffers().items()}
        batch = probe.batch(trial, seed=steps)
        with writes:
            writes.taint(batch.tensors())
            probe.score(trial, batch, backward=True)
        steps += 1
    if added := reached & trial.network.tensors().keys() - start.keys():
        raise CompileError(
            f"the model makes the buffer {min(added)!r} from its examples as it runs; register it in __init__, in the "
            "shape that it will have, and list it in model.local or model.shared"
        )
    after = {name: tensor for name, tensor in trial.network.all_tensors().items() if name in start}
    written = {
        name
        for name, tensor in after.items()
        if tensor is not first[name] or writes.has_written(tensor) or not are_equal(tensor, start[name])
    }
    statistics = {name for name in written if writes.has_statistic(after[name]) and not writes.has_data(after[name])}
    from_data = {name for name in written - statistics if writes.has_data(after[name])}
    if doubtful := {name for name in written - statistics - from_data if not start[name].requires_grad}:
        # Python and NumPy can carry data where no operator shows it, so try as many steps on other examples.
        other = step.copy()
        for seed in range(steps, 2 * steps):
            probe.score(other, probe.batch(other, seed=seed), backward=True)
        others = other.network.all_tensors()
        from_data |= {name for name in doubtful if not are_equal(after[name], others[name])}
    still_changing = {name for name in written & before.keys() if not are_equal(after[name], before[name])}
    return WriteSurvey(written, from_data, statistics, still_changing, {name: after[name] for name in written})


def _reached(writes: WriteTracker, network: BoundModel) -> set[str]:
    return {name for name, tensor in network.all_tensors().items() if writes.has_data(tensor)}


class BufferPlan(NamedTuple):
    """How a step treats its tensors. `local` and `shared` hold the names that the job's globs match."""

    step: TrainStep
    changing: frozenset[str]
    """Every tensor that a task may change, as far as can be told without a trace."""
    writes: WriteSurvey
    local: frozenset[str]
    shared: frozenset[str]


def classify(step: TrainStep, local_globs: Collection[str], shared_globs: Collection[str]) -> BufferPlan:
    """Find out which tensors change. A buffer that carries something from step to step joins the `state_dict`."""
    network = step.network
    local, shared = _listed(network, local_globs, "model.local"), _listed(network, shared_globs, "model.shared")
    if both := local & shared:
        raise CompileError(f"{min(both)!r} is in both model.local and model.shared; remove it from one")
    _check_real(network)
    _check_modes(network)
    found, start = _survey(step, local), network.all_tensors()
    lasting = found.from_data | found.statistics | found.still_changing
    kept = {name for name in lasting if found.after[name].shape == start[name].shape}
    expected = shared | local.intersection(local_globs)  # A layer's name also stands for its masks and the like.
    for name in (kept | expected - found.written) - network.tensors().keys():
        set_persistent(*network.owner(name), True)
    own = network.tensors()
    untrained = {name for name, tensor in own.items() if not tensor.requires_grad}
    statistics = found.statistics | _unreached_statistics(network) - found.from_data
    changing = own.keys() & found.written | statistics | own.keys() & expected
    constants = {name for name in network.buffers().keys() & own.keys() if _is_small(own[name])}
    network = replace(
        network,
        omitted=frozenset(
            name
            for first, others in network.aliases().items()
            if first.startswith(LOSS_PREFIX) and first in untrained - changing
            for name in (first, *others)
        ),
        constants=frozenset(constants - found.written),
        caches=frozenset(found.written - own.keys()),
        placeholders={
            name: torch.zeros_like(found.after[name])
            for name in found.statistics & own.keys()
            if is_range(network, name) and (own[name].shape != found.after[name].shape or own[name].isinf().any())
        },
    )
    unlisted = frozenset(changing & untrained) - statistics - local - shared
    return BufferPlan(
        replace(step, network=network, unlisted=unlisted),
        frozenset(changing | (own.keys() - untrained)),
        found._replace(statistics=statistics),
        local,
        shared,
    )


def _is_small(buffer: Tensor) -> bool:
    """Whether a buffer may be a constant. Codes in small integers may not, since a program would hold them widened."""
    return buffer.numel() <= (_MAX_CONSTANT_CODES if buffer.dtype in SMALL_INTEGERS else _MAX_CONSTANT)


def _listed(network: BoundModel, globs: Collection[str], key: str) -> frozenset[str]:
    """Return the tensors that the globs match, each by its first name if it is tied."""
    firsts = {name: name for name in network.all_tensors()}
    firsts |= {alias: name for name, aliases in network.aliases().items() for alias in aliases}
    return frozenset(firsts[name] for name in matching(globs, firsts, key, CompileError))


def _unreached_statistics(network: BoundModel) -> frozenset[str]:
    """Return the statistics of all of torch's normalisations, since synthetic examples may not reach them all."""
    trial = network.copy().module.train()
    return frozenset(
        f"{place}.{name}".removeprefix(".")
        for place, layer in trial.named_modules()
        if isinstance(layer, NormBase) and layer.training and layer.track_running_stats
        for name in _STATISTICS
        if type(layer).forward.__module__.startswith("torch.") and getattr(layer, name) is not None
    )


def _check_real(network: BoundModel) -> None:
    """Refuse a complex tensor in the `state_dict`, since weights are stored, averaged and noised as real numbers."""
    for name, tensor in network.tensors().items():
        if tensor.is_complex():
            raise CompileError(
                f"{name!r} is complex, and a model's weights must be real; keep torch.view_as_real of it, and call "
                "torch.view_as_complex on that in `forward`"
            )


def _check_modes(network: BoundModel) -> None:
    """Refuse a model whose `eval()` rewrites its weights, since it would miss the ones that a device holds."""
    trial = network.copy()
    with probe.running(trial, training=True), WriteTracker() as writes:
        trial.module.eval()
    if changed := [name for name, tensor in trial.tensors().items() if writes.has_written(tensor)]:
        raise CompileError(
            f"the model's eval() rewrites {changed[0]!r}, which a device would not do; "
            "switch that off, as with merge_weights=False for LoRA layers"
        )


def check_uploads(plan: BufferPlan, *, is_noised: bool, resumed: Collection[str] = ()) -> None:
    """Refuse to upload a buffer that may hold examples, or statistics that noise would wreck.

    A stored run that has such statistics among its `resumed` uploads may still finish, with a warning.
    """
    network, found = plan.step.network, plan.writes
    own = network.tensors()
    if unlisted := sorted(own.keys() & found.from_data - plan.local - plan.shared):
        name = unlisted[0]
        listed = ", ".join(repr(each) if each.startswith(LOSS_PREFIX) else each for each in unlisted)  # As YAML needs.
        shared = "to upload it all the same" if own[name].is_floating_point() else "to start it afresh with each task"
        raise CompileError(
            f"the model writes to {name!r} from its examples, so it may hold them as they are; list it in model.local, "
            f"to keep it on each device, or in model.shared, {shared}: [{listed:.300}]"
        )
    uploaded = {name for name in plan.changing - plan.local if own[name].is_floating_point()}
    for name in sorted(own.keys() & found.written - network.placeholders.keys()):
        if own[name].shape != found.after[name].shape:
            raise CompileError(f"the model changes the shape of {name!r}; register it in the shape that it will have")
        if name in uploaded and not own[name].isfinite().all():
            raise CompileError(f"{name!r} starts at infinity or NaN, which no update can move; start it at a number")
    if is_noised and (wrecked := sorted(uploaded & found.statistics)):
        name, globs = wrecked[0], _globs_for(wrecked, own.keys())
        layer = f"the {type(_owner(network, name)).__name__} {name.rpartition('.')[0]!r}"
        if all(each in resumed for each in wrecked):
            logger.warning(
                f"This run noises the statistics of {layer}, which harms the model; a new one would be refused"
            )
            return
        if is_range(network, name):
            raise CompileError(
                f"privacy's clipping and noise would wreck the ranges of {layer}; {FIX_RANGES}; "
                f"or keep them on each device, with `model.local: {globs}`"
            )
        raise CompileError(
            f"privacy's clipping and noise would wreck the running statistics of {layer}; use GroupNorm or LayerNorm; "
            f"or, if the model starts with good statistics, keep those, with `model.frozen: {globs}`; "
            f"or let each device keep its own, with `model.local: {globs}`"
        )


def _globs_for(names: Collection[str], every: Collection[str]) -> list[str]:
    """Return the fewest globs that match these names and no others."""
    globs = {name: f"*{name.rpartition('.')[2]}" for name in names}
    exact = {glob for glob in set(globs.values()) if set(matching_glob(every, glob)) <= set(names)}
    return sorted({glob if glob in exact else name for name, glob in globs.items()})


def _owner(network: BoundModel, name: str) -> nn.Module:
    return network.owner(name)[0]


def is_range(network: BoundModel, name: str) -> bool:
    """Whether this tensor belongs to a quantisation observer."""
    return any(base.__module__.startswith(QUANTISATION) for base in type(_owner(network, name)).__mro__)
