"""Finding synthetic inputs that suit the model, where the usual ones, from 0 to 1, are outside its domain.

The ranges go into the bundle. So they come from a fixed list, by trying the model, and owe nothing to the job's data.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from device_runtime.specs import Feature
from exporters.errors import CompileError
from exporters.models.step import TrainStep
from exporters.torch_internals import pad_packed_kernel
from exporters.tracing.stand_ins import replacing
from host.packager import probe

Features = Mapping[str, Feature]

_RANGES = ((1.5, 2.5), (0.25, 0.75), (-0.75, -0.25), (-2.5, -1.5), (20, 30), (0.01, 0.02), (200, 300), (2000, 3000))
_MIXTURES, _MIXED_COLUMNS = 200, 64
_ROWS, _SEEDS = 64, (0, 1, 2)


def suited_step(
    features: Features, model: nn.Module, step_for: Callable[[Features], TrainStep], batch_size: int
) -> TrainStep:
    """Return the step for the features with the first ranges on which PyTorch's loss and gradients are finite.

    If there are none, return the step for the `features` as they are, or raise what making it raised.
    """
    rows = max(2, min(batch_size, _ROWS))
    features, step = _with_unpadded_tokens(features, model, step_for)
    try:
        step = step or step_for(features)
    except CompileError as error:
        # The user's code may itself refuse values, as an embedding does of -1. No range cures any other refusal.
        for candidate in _candidates(features) if error.__cause__ else ():
            with suppress(CompileError):
                if all(_are_finite(step := step_for(candidate), rows)):
                    return step
        raise
    if any(_are_finite(step, rows)):
        return step
    for candidate in (*_candidates(features), *_mixtures(features)):
        network = replace(step.network, features=with_ranges(step.network.features, candidate))
        if all(_are_finite(replace(step, network=network), rows)):
            return step_for(candidate)  # The first one's objective was fitted to its labels on NaN.
    return step


def _with_unpadded_tokens(
    features: Features, model: nn.Module, step_for: Callable[[Features], TrainStep]
) -> tuple[Features, TrainStep | None]:
    """Keep the padding's value out of synthetic tokens, if the model packs them by it, as with `(x != 0).sum(1)`.

    Otherwise what it unpacks would be shorter than the batch and its labels, as it is for no real batch. Beside the
    features, this returns their step if it had to be made.
    """
    tokens = {name: x for name in _open(features) if (x := features[name]).length and x.dtype == "int64"}
    if not (tokens and any(isinstance(layer, nn.RNNBase) for layer in model.modules())):
        return features, None
    unpacked, step = set(), None

    def unpack(*args: Any) -> Any:
        unpacked.add(args[-1])  # This is the length of the result.
        return pad_packed_kernel(*args)

    with suppress(CompileError), replacing({pad_packed_kernel: unpack}, {}):
        step = step_for(features)
    if unpacked <= {x.shape[0] for x in features.values() if x.length}:
        return features, step
    words = min((layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)), default=2)

    def unpadded(x: Feature) -> Feature:
        pad = int(x.pad or 0)
        widest = max(range(max(pad + 1, 0), words), range(min(pad, words)), key=len)
        return x.replace(trial_ranges=((widest.start, widest.stop),))

    return {**features, **{name: unpadded(x) for name, x in tokens.items()}}, None


def check_places(step: TrainStep) -> None:
    """Refuse a model that fails on the last place of an encoded index, which some device's value would have."""
    for name, feature in step.network.features.items():
        if not (feature.encoding and feature.dtype == "int64"):
            continue
        places = [count or 1 for rule in feature.encoding.rules for count in rule.places]
        examples = probe.batch(step, probe.few_rows(step.network))
        examples.features[name][:] = torch.tensor(places).reshape(feature.shape) - 1
        try:
            probe.score(step.copy(), examples)
        except CompileError as error:
            raise CompileError(
                f"the model fails on the highest index that data.columns can give its input {name!r}; give the "
                f"embedding {' and '.join(f'{count:,}' for count in places):.200} rows, one being for unknowns"
            ) from error


def with_ranges(features: Features, source: Features) -> dict[str, Feature]:
    """Give each feature the ranges of its namesake in `source`."""
    ranges = {name: each.trial_ranges for name, each in source.items()}
    return {name: each.replace(trial_ranges=ranges.get(name)) for name, each in features.items()}


def _open(features: Features) -> list[str]:
    """Return the names of the features that may be given ranges."""
    return [name for name, x in features.items() if not (x.trial_ranges or x.made_from or x.dtype == "bool")]


def _candidates(features: Features) -> Iterator[Features]:
    """Give one range to one feature, or to all the floats."""
    names = _open(features)
    floats = tuple(name for name in names if features[name].dtype == "float32")
    groups = dict.fromkeys(filter(None, [*((name,) for name in names), floats]))
    for limits in _RANGES:
        for group in groups:
            yield {**features, **{name: features[name].replace(trial_ranges=(limits,)) for name in group}}


def _mixtures(features: Features) -> Iterator[Features]:
    """Give each column of the floats a range of its own, for a model that needs one column to exceed another."""
    chance, floats = random.Random(0), {name: features[name] for name in _open(features)}
    widths = {name: (1, *each.shape)[-1] for name, each in floats.items() if each.dtype == "float32"}
    for _ in range(_MIXTURES if 1 < sum(widths.values()) <= _MIXED_COLUMNS else 0):
        ranges = {name: tuple(chance.choices(_RANGES[:5], k=width)) for name, width in widths.items()}
        yield {**features, **{name: floats[name].replace(trial_ranges=each) for name, each in ranges.items()}}


def _are_finite(step: TrainStep, rows: int) -> Iterator[bool]:
    """Say of each of a few synthetic batches whether PyTorch can train on it."""
    return (probe.can_train(step, rows, seed) for seed in _SEEDS)
