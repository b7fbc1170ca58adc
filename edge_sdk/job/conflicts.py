"""The checks that span a job's sections: choices that cannot go together, and types that a plugin must supply."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from device_runtime.config.plugins import Components
from host.aggregation.optimizers import optimizer_for
from host.aggregation.robust import own_aggregator
from host.settings import AGGREGATORS, Federation

if TYPE_CHECKING:
    from edge_sdk.job.settings import JobKeys


class Choice(NamedTuple):
    """Something that a job may have chosen, under the name by which a message calls it."""

    text: str
    is_in: Callable[[JobKeys], object]


class Conflict(NamedTuple):
    """Two choices that are each valid but cannot go together, with the reason and the fix."""

    one: Choice
    other: Choice
    reason: str

    def __str__(self) -> str:
        return f"{self.one.text} cannot go with {self.other.text}: {self.reason}"


def _declares(job: JobKeys, component_type: str) -> bool:
    """Return whether the train config has a component of this type. Its faults are left for the resolver to explain."""
    components = job.train.get("components")
    declared = components if isinstance(components, list) else ()
    return any(isinstance(each, dict) and each.get("type") == component_type for each in declared)


_SECTION = Choice("a privacy section", lambda job: job.privacy)
_FILTER = Choice("Filter.DP", lambda job: _declares(job, "Filter.DP"))
_PRIVACY = Choice("a privacy section or Filter.DP", lambda job: _SECTION.is_in(job) or _FILTER.is_in(job))
_SECURE = Choice("privacy.secure_aggregation", lambda job: job.privacy and job.privacy.secure_aggregation)
_ASYNC = Choice("federation.mode async", lambda job: job.federation.mode == "async")
_BY_EXAMPLES = Choice(
    "federation.aggregator.weighting examples", lambda job: job.federation.aggregator.weighting == "examples"
)
_HOST_NOISE = Choice("privacy.mode central or ftrl", lambda job: job.privacy and job.privacy.kind.trusts_host)
_EACH_UPDATE = Choice(
    "federation.aggregator.type median, trimmed_mean or your own",
    lambda job: job.federation.aggregator.needs_each_update,
)
_MAX_NORM = Choice("federation.aggregator.max_norm", lambda job: job.federation.aggregator.max_norm)
_UPLOAD = Choice("compression.upload", lambda job: job.compression and job.compression.upload)
_TOP_K = Choice("compression.upload top_k", lambda job: job.compression and job.compression.upload == "top_k")
_BY_RANK = Choice(
    "federation.aggregator.type median or trimmed_mean",
    lambda job: job.federation.aggregator.type in ("median", "trimmed_mean"),
)
_DEVICE_SCORES = Choice("evaluation.devices", lambda job: job.evaluation.devices)
_NO_DEVICE_SCORES = Choice("a job without evaluation.devices", lambda job: not _DEVICE_SCORES.is_in(job))
_SCORE_TIMEOUT = Choice("evaluation.timeout", lambda job: "timeout" in job.evaluation.model_fields_set)
_PRIVATE_SCORES = Choice(
    "evaluation.devices under privacy", lambda job: _DEVICE_SCORES.is_in(job) and _PRIVACY.is_in(job)
)
_NO_PRIVATE_SCORES = Choice(
    "a job that lacks evaluation.devices or privacy", lambda job: not _PRIVATE_SCORES.is_in(job)
)
_SCORE_TERMS = Choice("evaluation.share or ranges", lambda job: job.evaluation.share or job.evaluation.ranges)
_MIN_EXAMPLES = Choice("eligibility.min_examples", lambda job: job.eligibility and job.eligibility.min_examples)
_STOPPING = Choice("federation.early_stopping", lambda job: job.federation.early_stopping)
_UNSCORED = Choice(
    "a job that nothing scores", lambda job: not (_DEVICE_SCORES.is_in(job) or (job.data and job.data.has_test))
)

CONFLICTS = (
    Conflict(_SECTION, _FILTER, "a job has one guarantee and one budget; remove one of the two"),
    Conflict(
        _BY_EXAMPLES,
        _PRIVACY,
        "a device with more examples would move the model by more than the noise can hide; remove the weighting",
    ),
    Conflict(_ASYNC, _SECURE, "masks cancel only within a cohort that is fixed beforehand; use mode sync"),
    Conflict(_EACH_UPDATE, _SECURE, "the rule needs each update, and the host sees only their sum; use type mean"),
    Conflict(
        _EACH_UPDATE,
        _HOST_NOISE,
        "the noise is sized for the mean, and one device can move another rule further; use type mean, or mode local",
    ),
    Conflict(
        _EACH_UPDATE, _BY_EXAMPLES, "only the mean has weights, and a device can claim any count; remove the weighting"
    ),
    Conflict(_MAX_NORM, _SECURE, "the host cannot measure a masked update; remove it, and lower privacy.clip_norm"),
    Conflict(_UPLOAD, _SECURE, "a masked update is uniform noise, which cannot be compressed; compress only downloads"),
    Conflict(_TOP_K, _BY_RANK, "most devices leave out any one value, so the rule would choose zero; use upload int8"),
    Conflict(
        _EACH_UPDATE,
        _PRIVATE_SCORES,
        "the scores come with the updates, and only their mean undoes the noise; use type mean",
    ),
    Conflict(
        _SCORE_TERMS, _NO_PRIVATE_SCORES, "it bounds the scores that get noise; add what is missing, or remove it"
    ),
    Conflict(_SCORE_TIMEOUT, _PRIVATE_SCORES, "the scores come with the updates, so nothing waits for them; remove it"),
    Conflict(
        _MIN_EXAMPLES,
        _PRIVACY,
        "whether a device took part would reveal how many examples it has, with no noise; remove min_examples",
    ),
    Conflict(
        _SCORE_TIMEOUT,
        _NO_DEVICE_SCORES,
        "it limits the wait for devices' scores; set evaluation.devices, or remove it",
    ),
    Conflict(_STOPPING, _UNSCORED, "it would have no score to stop on; add data.test_path or evaluation.devices"),
)


def has_private_scores(job: JobKeys) -> bool:
    return bool(_PRIVATE_SCORES.is_in(job))


def first_conflict(job: JobKeys) -> Conflict | None:
    return next((each for each in CONFLICTS if each.one.is_in(job) and each.other.is_in(job)), None)


def check_own_parts(federation: Federation, components: Components) -> None:
    """Raise EdgeError unless the server optimizer and the aggregator can be built, before any work is done."""
    optimizer_for(federation.server_optimizer, components)
    if federation.aggregator.type not in AGGREGATORS:
        own_aggregator(federation.aggregator, components)
