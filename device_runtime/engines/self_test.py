"""The self-test, which shows that a program trains as PyTorch did, on this engine and this hardware.

Exporters and runtimes fail silently, with a right loss beside a wrong gradient. So the packager runs this before it
writes a bundle, and each device runs it before it trains. The inputs come from a formula, so they take no room and any
language can make them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from device_runtime.bundle import migration
from device_runtime.bundle.archive import SELF_TEST, Bundle
from device_runtime.bundle.manifest import Lengths, Manifest
from device_runtime.engines.interface import Draws, Model, SplitTrainingRun, StepOutput, Trainable, scorer_of
from device_runtime.errors import BundleError
from device_runtime.interfaces import Batch, rows_in, take
from device_runtime.mapping import release
from device_runtime.schema import Schema, explain
from device_runtime.specs import Feature, Label
from device_runtime.tensors import Array, Tensors

SCALAR = "scalar "
"""How the names of an objective's further scalars begin, among a trial's answers. Only the packager checks those."""

Faults = dict[str, str | None]
"""What is wrong with each of a trial's answers, by name. A right answer has None."""


class Expected(Schema):
    """One of PyTorch's answers."""

    sample: tuple[float, ...]
    """The answer's values at the positions that `sample` picks."""
    tolerance: NonNegativeFloat
    """The most that the root mean square of the difference may be."""


class Trial(Schema):
    """A few training steps on synthetic batches, and what PyTorch made of them."""

    seed: NonNegativeInt
    lr: NonNegativeFloat
    rows: tuple[PositiveInt, ...]
    """The size of each training step's batch. Evaluation comes first, on a batch as large as the first."""
    lengths: dict[str, tuple[PositiveInt, ...]] = Field({}, exclude_if=lambda lengths: not lengths)
    """The size of each free length in each of those batches."""
    blank: bool = False
    split: bool = Field(False, exclude_if=lambda split: not split)
    """Whether it trains with the two programs of DP-SGD, on the mean of the rows' gradients."""
    expected: dict[str, Expected] = {}

    def batches(self, manifest: Manifest) -> list[Batch]:
        """Return the trial's batches, in order."""
        stream = Stream(self.seed)
        lengths = ({name: sizes[step] for name, sizes in self.lengths.items()} for step in range(len(self.rows)))
        return [
            synthetic_batch(manifest, stream, rows, sizes, blank=self.blank)
            for rows, sizes in zip(self.rows, lengths, strict=True)
        ]


class ScoreTrial(Schema):
    """One call of the `score` program on synthetic inputs, and the totals that the host made of them."""

    rows: PositiveInt
    lengths: dict[str, PositiveInt] = Field({}, exclude_if=lambda lengths: not lengths)
    """The size of each free length."""
    expected: dict[str, Expected]


class SelfTest(Schema):
    cases: tuple[tuple[Trial, ...], ...]
    """Each answer of each case must be right in at least one of the case's trials.

    Rounding can tip a ReLU over its kink, which changes a gradient by far more than rounding. That is chance, so it
    does not spoil the same answer in every trial, as a wrong rule would.
    """
    score: ScoreTrial | None = Field(None, exclude_if=lambda score: score is None)


class Stream:
    """Uniform draws from [0, 1): a counter through MurmurHash3's 32-bit finaliser, keeping the top 24 bits."""

    def __init__(self, seed: int) -> None:
        self.seed, self._counter = seed, seed << 24

    def random(self, size: tuple[int, ...], dtype: Any = np.float32) -> Array:
        count = math.prod(size)
        x = np.arange(self._counter + 1, self._counter + count + 1, dtype=np.int64).astype(np.uint32)
        self._counter += count
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return (((x ^ (x >> 16)) >> 8).astype(dtype) / dtype(1 << 24)).reshape(size)


def synthetic_batch(
    manifest: Manifest, stream: Stream, rows: int, lengths: Lengths | None = None, *, blank: bool = False
) -> Batch:
    """Return a batch that the programs can take, drawn from `stream`. A free length is by default at its longest.

    In a `blank` one the first of several channels of each float feature is zero, and so are the gradients of the
    weights that read it. The other channels are kept, or every normalisation would divide rounding errors by its
    epsilon.
    """
    slots, features = manifest.train.inputs, Tensors()
    lengths = {name: each.max for name, each in manifest.train.lengths.items()} | dict(lengths or {})
    for slot in (slot for slot in slots if slot.role == "feature"):
        spec = manifest.features[slot.name]
        if spec.made_from:
            source = manifest.features.get(spec.made_from) or manifest.labels[spec.made_from]
            length = lengths.get(source.length or "", source.shape[0])
            features[slot.name] = length_or_mask(spec, rows, length).astype(slot.dtype)
        else:
            features[slot.name] = feature(stream, slot.shape_for(rows, lengths), slot.dtype, spec, blank)
    shapes = {slot.name: slot.shape_for(rows, lengths) for slot in slots if slot.role == "label"}
    labels = {name: label(stream.random(shapes[name]), spec) for name, spec in manifest.labels.items()}
    return Batch(features, next(iter(labels.values())) if len(labels) == 1 else labels)


def feature(stream: Stream, shape: tuple[int, ...], dtype: str, spec: Feature, blank: bool = False) -> Array:
    """Return synthetic values for one feature, in the shape and type that it has after any transform."""
    draws = stream.random(shape)
    if spec.trial_ranges:
        low, high = (np.resize(ends, math.prod(shape[1:])).reshape(shape[1:]) for ends in np.array(spec.trial_ranges).T)
        return _between(low, high, draws, dtype)
    if dtype == "float32":
        if blank and draws.ndim > 1 and draws.shape[1] > 1:
            draws[:, 0] = 0
        return draws
    if spec.limit:
        return _between(0, spec.limit, draws, dtype)
    # Other integers and booleans are taken for masks. One that hid a row's start could give NaN, and a mask can be read
    # either way; so rows start 1, 0 under an even seed and 0, 1 under an odd one, and the packager keeps what works.
    mask = (draws < 0.75).reshape(len(draws), -1)
    mask[:, :2] = [stream.seed % 2 == 0, stream.seed % 2 == 1][: mask.shape[1]]
    return mask.reshape(draws.shape).astype(dtype)


def length_or_mask(spec: Feature, rows: int, length: int) -> Array:
    """Return a feature that is made from a sequence. The first row has the whole `length`, and the rest 1, 2, 3..."""
    lengths = (np.arange(rows) - 1) % length + 1
    return (lengths if spec.length_of else np.arange(length) < lengths[:, None]).astype(spec.dtype)


def label(draws: Array, spec: Label) -> Array:
    """Turn uniform draws into labels that the loss can take."""
    low, high = spec.trial_range or (0, 1 if spec.dtype == "float32" else spec.class_count or 2)
    return _between(low, high, draws, spec.dtype)


def _between(low: float | Array, high: float | Array, draws: Array, dtype: str) -> Array:
    values = low + draws.astype(np.float64) * (high - low)
    return (values if dtype == "float32" else np.floor(values)).astype(dtype)


def synthetic_evaluation(manifest: Manifest, rows: int, lengths: Lengths | None = None) -> dict[str, Tensors]:
    """Return inputs for the `score` program, by role and name. They owe nothing to the model or its transforms."""
    assert manifest.score
    stream, inputs = Stream(0), dict[str, Tensors]()
    for slot in (slot for slot in manifest.score.inputs if slot.role != "rows"):
        draws, spec = stream.random(slot.shape_for(rows, lengths)), manifest.labels.get(slot.name)
        if slot.dtype != "float32":
            draws = (draws.astype(np.float64) * ((spec and spec.class_count) or 2)).astype(slot.dtype)
        inputs.setdefault(slot.role, {})[slot.name] = draws
    return inputs


def evaluation_draws(source: Bundle) -> Draws:
    """Return the draws with which the self-test in `source` evaluated, for a model that stays random."""
    return migration.self_test_draws() if source.format_version == migration.MIGRATED_VERSION else Stream(0)


def read_self_test(bundle: Bundle) -> SelfTest:
    try:
        return SelfTest.model_validate_json(bytes(bundle.read(SELF_TEST)))
    except ValidationError as error:
        raise BundleError(f"{bundle.path} needs a newer release: in {SELF_TEST}, {explain(error)}") from error


def run_self_test(model: Model, source: Bundle | None = None) -> None:
    """Raise unless `model` gives the answers in `source`, which by default is its own bundle."""
    source = source or model.bundle
    if fault := self_test_fault(model, source) or score_fault(model):
        raise BundleError(f"{source.path} fails its self-test on {model.engine}: {fault}; try another engine")


def self_test_fault(model: Trainable, source: Bundle) -> str | None:
    """Return the first way in which `model` fails the self-test in `source`, or None if it passes."""
    for case in read_self_test(source).cases:
        answers = (answer(model, source, source.local | source.starting_weights, trial) for trial in case)
        if fault := lasting_fault(_faults(given, trial) for given, trial in zip(answers, case, strict=True)):
            return fault
    return None


def score_fault(model: Model) -> str | None:
    """Return the first way in which the `score` program fails its trial, or None if it passes or there is none."""
    if not (scorer := scorer_of(model)):
        return None
    if not (trial := read_self_test(model.bundle).score):
        return "its score program has no trial"
    totals = scorer.score(synthetic_evaluation(model.manifest, trial.rows, trial.lengths), trial.rows)
    samples = {name: _kept(total, name, trial) for name, total in totals.items()}
    wrong = [name for name, fault in _faults(samples, trial).items() if fault]
    return f"its totals of {wrong[0]!r:.60} are not the host's" if wrong else None


def answer(model: Trainable, source: Bundle, weights: Tensors, trial: Trial, *, evaluates: bool = True) -> Tensors:
    """Run a trial, and return what it measures: the evaluation, each step's loss, and how far each weight moved.

    If the trial has `expected` answers, each array is only the sample that they hold, so that none is kept whole.
    """
    batches, draws = trial.batches(source.manifest), Stream(trial.seed + 128)
    if trial.split:
        return _answer_split(model.train_split(weights, trial.lr, draws), weights, batches, trial)
    answers = _evaluation(model.evaluate(weights, batches[0], evaluation_draws(source)), trial) if evaluates else {}
    run = model.train(weights, trial.lr, draws)
    for number, batch in enumerate(batches, 1):
        answers[f"loss of step {number}"] = np.array(getattr(run.step(batch), "loss", np.nan))
        if number % 2 == 0:  # However many batches a job accumulates, the optimizer steps more than once.
            run.flush()
    trained = run.weights()
    del run  # The optimizer's state may be larger than the weights.
    return answers | _updates(weights, trained, trial)


def _evaluation(scored: StepOutput, trial: Trial) -> Tensors:
    predictions = _kept(scored.predictions, "predictions", trial)
    answers = {"predictions": np.where(np.isinf(predictions), 0, predictions), "evaluation loss": np.array(scored.loss)}
    return answers | {
        f"{SCALAR}{name!r}": np.nan_to_num(np.array(each), True, 0, 0, 0) for name, each in scored.scalars.items()
    }


def _answer_split(run: SplitTrainingRun, weights: Tensors, batches: Sequence[Batch], trial: Trial) -> Tensors:
    """Run a trial of DP-SGD's programs. The first gradient is measured too, since Adam would hide a wrong scale."""
    answers = {}
    for number, batch in enumerate(batches, 1):
        rows = range(rows_in(batch))
        outcomes, gradients = zip(*(run.gradient(take(batch, slice(row, row + 1))) for row in rows), strict=True)
        mean = {name: np.asarray(np.mean([each[name] for each in gradients], axis=0)) for name in gradients[0]}
        answers[f"loss of step {number}"] = np.array(np.mean([outcome.loss for outcome in outcomes]))
        for name, gradient in mean.items() if number == 1 else ():
            answers[f"gradient of {name}"] = _kept(gradient, f"gradient of {name}", trial)
        run.descend(mean)
    return answers | _updates(weights, run.weights(), trial)


def _updates(old: Tensors, new: Tensors, trial: Trial) -> Tensors:
    """Return how far each weight moved. Each is taken out of `new`, so that its update can have its memory."""
    updates = {}
    for name in [*new]:
        after, before = (_kept(each, f"update of {name}", trial) for each in (new.pop(name), old[name]))
        updates[f"update of {name}"] = np.subtract(after, before, dtype=np.result_type(before, np.float32))
        release([old[name]])
    return updates


def _kept(array: Array, name: str, trial: Trial | ScoreTrial) -> Array:
    if not trial.expected:
        return array
    return sample(array, len(trial.expected[name].sample) if name in trial.expected else 0)


def sample(array: Array, count: int) -> Array:
    """Return up to `count` elements, spread over the array by a large prime stride."""
    return array.ravel()[np.arange(min(count, array.size), dtype=np.int64) * 2_654_435_761 % max(array.size, 1)]


def root_mean_square(array: Array) -> float:
    flat = array.ravel()
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size)) if flat.size else 0.0


def disagreement(name: str, given: Array, expected: Array, tolerance: float) -> str | None:
    """Say how `given` differs from `expected`, or return None if rounding explains the difference."""
    if given.shape != expected.shape:
        return f"the shape of the {name} is not PyTorch's"
    error = root_mean_square(np.subtract(given, expected))
    if error <= tolerance:  # This is false for NaN.
        return None
    return f"it is off by {error:.2g} in the {name}, where rounding explains {tolerance:.2g}"


def lasting_fault(trials: Iterable[Faults]) -> str | None:
    """Return the fault of an answer that is wrong in every trial, or None. It reads no more trials than it must."""
    lasting: Faults | None = None
    for faults in trials:
        lasting = {name: fault for name, fault in (lasting or faults).items() if fault and faults.get(name, fault)}
        if not lasting:
            return None
    return next(iter(lasting.values())) if lasting else "it has no trial"


def _faults(samples: Tensors, trial: Trial | ScoreTrial) -> Faults:
    return {
        name: disagreement(name, samples.get(name, np.empty(0)).ravel(), np.array(each.sample), each.tolerance)
        for name, each in trial.expected.items()
    }
