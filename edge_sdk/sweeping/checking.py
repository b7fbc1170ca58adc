"""Refusing a sweep before any trial has run."""

from itertools import islice

from device_runtime.components import find_trainer
from device_runtime.errors import EdgeError
from edge_sdk.bundling import config_of
from edge_sdk.emulator.eligibility import eligible_devices
from edge_sdk.emulator.engines import check_devices
from edge_sdk.extras import require_extra
from edge_sdk.job import Job, JobError, load_plugins
from edge_sdk.job.loading import Draft
from edge_sdk.job.settings import naming
from edge_sdk.job.user_code import check_model_args
from edge_sdk.sweeping.reuse import Shelf
from edge_sdk.sweeping.search import Values, combinations, corners

_COMPANIONS = 64
"""How many combinations of the other keys a value is tried with, before it is refused."""


def job_with(draft: Draft, values: Values) -> Job:
    return draft.with_values(values, "sweep.over").finish()


def check_settings(job: Job) -> None:
    if not job.sweep.over:
        raise JobError(
            f"{job.origin} names no key to search; add one under sweep.over, "
            "or pass one as in --over 'federation.server_optimizer.lr=[0.5, 1, 2]'"
        )
    if not job.sweep.is_grid:
        with naming(job.origin, "sweep: this search is not a grid, and needs Optuna"):
            require_extra("optuna")


def check_values(draft: Draft, job: Job, shelf: Shelf) -> None:
    """Refuse any value that no trial could have. One that only clashes with another makes a failed trial instead."""
    choices = corners(job.sweep)
    passed: list[Values] = []
    for key, listed in choices.items():
        for value in listed:
            if not any(each[key] == value for each in passed):
                passed.append(
                    _first_valid(draft, [*islice(combinations(choices | {key: [value]}), _COMPANIONS)], shelf)
                )


def _first_valid(draft: Draft, candidates: list[Values], shelf: Shelf) -> Values:
    errors = []
    for values in candidates:
        try:
            _check(job_with(draft, values), values, shelf)
        except EdgeError as error:
            errors.append(error if str(error).startswith("sweep.over") else JobError(f"{error}{_given(values)}"))
        else:
            return values
    raise errors[0]


def _given(values: Values) -> str:
    return f" (in the trial with {', '.join(f'{key}={value!r:.60}' for key, value in values.items())})"


def _check(job: Job, values: Values, shelf: Shelf) -> None:
    """Check all that needs no model to be built."""
    if job.data and not (job.data.has_test or job.evaluation.devices):
        raise JobError(
            f"{job.origin} has no score to choose a trial by; "
            "add data.test_path, data.test_fraction or evaluation.devices"
        )
    trainer = find_trainer(config_of(job))
    for key, rate in values.items():
        if (
            key.endswith(".args.lr")
            and rate == trainer.optimizer.args.get("lr")
            and rate not in (None, trainer.ungrouped_lr)
        ):
            raise JobError(f"sweep.over: {key} has no effect, since the trainer's own lr comes first; search that one")
    check_devices(job)
    from host.packager.components import resolve_config

    with naming(job.train_origin):
        resolve_config(job.train, load_plugins(job.plugins), job.guarantee)
    if any(key.startswith("model") for key in values):
        check_model_args(job)
    data = shelf.data(job, values)
    with naming(job.origin):
        job.federation.for_population(len(eligible_devices(job.eligibility, data)))
