"""Whether a job is the one that a run was started with.

The answer must survive a moved folder, a new signing key, another engine and a later compiler. So programs are compared
by what they compute, and never by their bytes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from pydantic import Field

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.eligibility import Eligibility
from device_runtime.bundle.planning import group_rates
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.columns import as_written
from device_runtime.compression import Compression
from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.interface import Model
from device_runtime.engines.self_test import (
    Faults,
    Stream,
    disagreement,
    lasting_fault,
    read_self_test,
    root_mean_square,
    self_test_fault,
    synthetic_batch,
)
from device_runtime.interfaces import Batch
from device_runtime.narrow import frozen_dtype, tensor_of
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.schema import Schema
from host.settings import EvaluationSettings, Federation

_ABSENT = object()
_MAY_MEND_A_FAILURE = re.compile(r"federation\.(round_timeout|guard|lr_schedule|server_optimizer\.lr)\b")
_RATE = re.compile(r"train\.\S+\.args\.lr ")
_GROUP_RATE = re.compile(r"train\.\S+\.args\.param_groups\[\d+\]\.lr was ")


class JobIdentity(Schema):
    """All that decides a run's results, apart from its bundle. A key that an older run lacks takes its default."""

    name: str
    is_named: bool
    """Whether the job states its name. Otherwise the name is that of its file, which is free to change."""
    seed: int
    federation: Federation
    data: str | None
    """A digest of the examples and their split. None for a served run, whose devices bring their own."""
    plugins: dict[str, str]
    """From each type that a plugin provides to a digest of its source."""
    fleet: dict[str, Any] | None = None
    """The keys of an emulated job's `fleet` that are not at their defaults, if it has that section."""
    evaluation: EvaluationSettings = Field(EvaluationSettings(), exclude_if=lambda keys: keys == EvaluationSettings())
    lr: float | None = Field(None, exclude_if=lambda lr: lr is None)
    """The trainer's rate, if it was changed after a failure and so is no longer the bundle's."""
    sources: dict[str, str] | None = None
    """The keys of `model` and `data`, for a report to show. A resume goes by what they led to, and not by these."""
    secret_noise: bool = False
    """Whether an emulated run began with secret noise, as opposed to noise drawn from the job's seed."""
    test_data: str | None = None
    """A digest of the examples on which a served run was last scored. They may change when it is served again."""
    test_changes: tuple[int, ...] = ()
    """The first version after each such change."""

    @property
    def is_served(self) -> bool:
        return self.data is None

    def scored_on(self, test_data: str | None, next_version: int) -> Self:
        """Return the identity of this run once it resumes with `test_data`. A start without any changes nothing."""
        if test_data in (None, self.test_data):
            return self
        changes = sorted({*self.test_changes, next_version}) if self.test_data else ()
        return self.replace(test_data=test_data, test_changes=tuple(changes))


def differences(
    was: JobIdentity, old: Bundle, job: JobIdentity, model: Model, *, has_failed: bool = False
) -> list[str]:
    """Say in a user's words how `job` and its `model` differ from the job that a run `was`, and its `old` bundle.

    The number of rounds is free to change. Once a served run `has_failed`, so are the keys that might mend it.
    """
    found = [*changes(_settings(was, old), _settings(job, model.bundle))]
    if has_failed:
        found = [change for change in found if not _MAY_MEND_A_FAILURE.match(change)]
    rates, lr = [change for change in found if _RATE.match(change)], model.manifest.lr
    if len(rates) <= 1 and lr != old.manifest.lr and (has_failed or lr == was.lr):
        # Each task carries its rate, so devices can keep the bundle that they have pinned, which scales every group.
        found = [change for change in found if change not in rates and not _GROUP_RATE.match(change)]
        if not found and not _scales_alike(old, model.bundle):
            found.append(
                f"the trainer's lr was {old.manifest.lr!r} and is now {lr!r}, "
                "which needs the lr of each of its param_groups to change by the same factor"
            )
    elif not has_failed and was.lr not in (None, lr):
        found.insert(0, f"the trainer's lr was {was.lr!r} and is now {lr!r}")
    if was.name != job.name and (was.is_named or job.is_named):
        found.append(f"name was {was.name!r:.60} and is now {job.name!r:.60}")
    if was.data != job.data:
        found.append("the data, or its split among devices, has changed")
    found += [
        f"the plugin that provides {name!r} has changed"
        for name in sorted(was.plugins | job.plugins)
        if was.plugins.get(name) != job.plugins.get(name)
    ]
    # Most of the above change the model too, and to say so would only bury the cause.
    return found or [*_model_changes(old, model)][:1]


def _scales_alike(old: Bundle, new: Bundle) -> bool:
    """Whether each parameter group's rate is the same multiple of the trainer's in both bundles."""
    before, after = (
        [rate / (each.manifest.lr or 1) for part in each.train_config["components"] for rate in _group_rates(part)]
        for each in (old, new)
    )
    return len(before) == len(after) and np.allclose(before, after, rtol=1e-6, atol=0)


def _group_rates(component: dict[str, Any]) -> list[float]:
    return group_rates(component.get("args") or {})


def _settings(job: JobIdentity, bundle: Bundle) -> dict[str, Any]:
    federation = job.federation.model_dump(exclude={"rounds"})
    fleet = {} if job.fleet is None else {"fleet": job.fleet}
    return (
        {"seed": job.seed, "federation": federation, "train": bundle.train_config}
        | {"evaluation": job.evaluation.model_dump(mode="json")}
        | fleet
        | {"model": {"frozen_dtype": frozen_dtype(bundle.manifest.weights)}}
        | {"columns": as_written(bundle.manifest.encodings)}
        | privacy_of(bundle.manifest.privacy)
        | compression_of(bundle.manifest.compression)
        | eligibility_of(bundle.manifest.eligibility)
        | device_of(bundle.manifest.device)
    )


def privacy_of(guarantee: Guarantee | None) -> dict[str, Any]:
    """Return the job's `privacy` section, if it has one, as a document for `changes`."""
    return {"privacy": guarantee.model_dump()} if guarantee else {}


def compression_of(compression: Compression | None) -> dict[str, Any]:
    return {"compression": compression.model_dump()} if compression else {}


def eligibility_of(eligibility: Eligibility | None) -> dict[str, Any]:
    return {"eligibility": eligibility.model_dump()} if eligibility else {}


def device_of(device: DeviceSettings) -> dict[str, Any]:
    return {"device": dict(device)}


def _interface(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    incidental = {"name", "stored_as", "group", "by_row"}
    tensors = {spec.name: spec.model_dump(exclude=incidental) for spec in manifest.weights}
    # A label's other fields say how it is scored. What the loss makes of it shows in the self-test.
    labels = {name: each.model_dump(include={"shape", "columns", "classes"}) for name, each in manifest.labels.items()}
    features = {name: each.model_dump(exclude={"trial_ranges"}) for name, each in manifest.features.items()}
    return {"features": features, "labels": labels, "model": tensors}


def _model_changes(old: Bundle, model: Model) -> Iterator[str]:
    """Yield how two models differ: in their tensors' shapes, else their starting weights, else their results."""
    new = model.bundle
    incidental = {"signer": "", "memory": None}
    if new.manifest.replace(**incidental) == old.manifest.replace(**incidental):  # A manifest hashes every file.
        return
    if found := [*changes(_interface(old), _interface(new))]:
        yield from found
        return
    before, after = old.completed(old.starting_weights), new.completed(new.starting_weights)
    was = {spec.name: spec for spec in old.manifest.weights}
    pairs = ((each.name, tensor_of(was[each.name], before), tensor_of(each, after)) for each in new.manifest.weights)
    if changed := [name for name, first, second in pairs if not np.array_equal(first, second)]:
        yield f"the model's starting weights have changed, in {min(changed)!r}"
        return
    differs: str | bool | None
    dtypes = {(label.dtype, new.manifest.labels[name].dtype) for name, label in old.manifest.labels.items()}
    if ("float32", "int64") not in dtypes:
        differs = self_test_fault(model, old) or _differs_on_wide_inputs(old, model)
    else:  # The old self-test has fractions for labels, so the old programs take the new one.
        differs = not old.manifest.engines or self_test_fault(CompiledModel(old, old.manifest.engines[0]), new)
    if differs:
        yield "the model has the same weights, but computes something else"


def _differs_on_wide_inputs(old: Bundle, model: Model) -> bool:
    """Compare two models on wider inputs than a self-test's 0 to 1, in which a new `clamp` or `abs` would not show."""
    if not old.manifest.engines or any(slot.role == "random" for slot in old.manifest.evaluate.inputs):
        return False
    before, weights = CompiledModel(old, old.manifest.engines[0]), old.starting_weights

    def faults(width: int, seed: int) -> Faults:
        batch = synthetic_batch(old.manifest, Stream(seed), min(old.manifest.evaluate.max_batch, 16))
        inputs = {name: (x - 0.5) * width if x.dtype.kind == "f" else x for name, x in batch.get_input().items()}
        was, now = (each.evaluate(weights, Batch(inputs, batch.get_label())) for each in (before, model))
        found = {}
        for name in ("predictions", "loss"):
            expected, given = (np.asarray(getattr(outcome, name)) for outcome in (was, now))
            finite = np.isfinite(expected) & np.isfinite(given)
            tolerance = 0.01 * root_mean_square(expected[finite]) + 1e-6
            found[name] = disagreement(name, given[finite], expected[finite], tolerance)
        return found

    seeds = [trial.seed for trial in read_self_test(old).cases[0]]  # The masks that they make suit the model.
    with suppress(Exception):  # A model need not take such inputs at all.
        return any(lasting_fault(faults(width, seed) for seed in seeds) for width in (2, 20, 2000))
    return False


def changes(was: Any, now: Any, place: str = "") -> Iterator[str]:
    """Yield each place where two JSON documents differ, in words."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from changes(was.get(key, _ABSENT), now.get(key, _ABSENT), f"{place}.{key}" if place else key)
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, (old, new) in enumerate(zip(was, now, strict=True)):
            yield from changes(old, new, f"{place}[{index}]")
    elif was is _ABSENT or now is _ABSENT:
        yield f"{place} has been {'added' if was is _ABSENT else 'removed'}"
    elif was != now:
        yield f"{place} was {was!r:.60} and is now {now!r:.60}"
