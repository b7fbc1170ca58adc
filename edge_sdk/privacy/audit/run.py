"""Running an audit: package the job, play its game many times in each world, and weigh the evidence."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.client import loop
from device_runtime.client.runtime import DeviceOptions
from device_runtime.components.trainer import too_few_examples
from device_runtime.pipeline import runner
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.randomness import Randomness, SeededRandomness
from device_runtime.tensors import Array
from edge_sdk.bundling import bundle_for, config_of
from edge_sdk.job import Job, JobError, load_plugins
from edge_sdk.job.data import load_data
from edge_sdk.privacy.audit.games import Game, GameSetup
from edge_sdk.privacy.audit.verdict import AuditVerdict, Evidence
from host.privacy.statement import Statement
from host.reporting.pipeline import describe_pipeline

REHEARSALS = 30
"""The games in each world that fix the threshold. A threshold that is a little off costs almost nothing."""
PROGRESS_SECONDS = 5.0

logger = logging.getLogger(__name__)


def run_audit(job: Job, trials: int, seed: int | None = None) -> AuditVerdict:
    """Audit a job. Without a `seed` the noise comes from the operating system, as on a device or a host."""
    statement = _statement_of(job)
    if statement.guarantee.noises_steps:
        job = _unsampled(job, statement.guarantee)
    data = load_data(job) if job.data else None
    bundle = bundle_for(job, data, ["onnx"])
    options = DeviceOptions(components=load_plugins(job.plugins))
    setup = GameSetup(bundle, _statement_of(job), job.federation, options, entropy_from(seed))
    with tempfile.TemporaryDirectory(prefix="edge-sdk-audit-") as scratch, _each_failure_once(bundle.manifest):
        verdict = judge(setup.game(Path(scratch)), statement, trials)
        # Under DP-SGD the scores have noise of their own, which an example that is trained on never meets.
        if statement.guarantee.noises_steps and bundle.manifest.private_scores and verdict.outcome != "refuted":
            of_scores = judge(setup.game(Path(scratch), is_held_back=True), statement, trials)
            return verdict if of_scores.outcome == "passed" else of_scores
    return verdict


def judge(game: Game, statement: Statement, trials: int) -> AuditVerdict:
    threshold = float(np.median(_play(game, REHEARSALS, "Rehearsal"), axis=1).mean())
    absent, present = _play(game, trials, "Trial")
    return AuditVerdict(statement, tuple(game.signs), game.claim, Evidence.of(absent, present, threshold))


def _statement_of(job: Job) -> Statement:
    statement = describe_pipeline(job.train, config_of(job), job.guarantee).privacy
    if statement is None or not statement.guarantee.is_noised:
        raise JobError(
            f"{job.origin} adds no noise, so it claims no epsilon to audit; "
            "give it a section such as `privacy: {mode: central, epsilon: 8}`"
        )
    return statement


def _unsampled(job: Job, terms: Guarantee) -> Job:
    """Return the job with the same noise and one step over every example, which is a plain Gaussian release."""
    assert job.privacy
    settled = {"noise_multiplier": terms.noise_multiplier, "max_participations": terms.max_participations}
    return job.replace(privacy=job.privacy.replace(**settled, epsilon=None, sample_rate=1.0, steps=1))


@contextmanager
def _each_failure_once(manifest: Manifest) -> Iterator[None]:
    """Log each failure only once in thousands of tasks, and never the lack of data that one world is meant to have."""
    seen: set[object] = {(str(too_few_examples(manifest, 0)),)}
    loggers = [logging.getLogger(module.__name__) for module in (loop, runner)]

    def is_new(record: logging.LogRecord) -> bool:
        text = tuple(record.args or ())[-1:]
        if record.levelno < logging.WARNING or text in seen:
            return False
        seen.add(text)
        return True

    for each in loggers:
        each.addFilter(is_new)
    try:
        yield
    finally:
        for each in loggers:
            each.removeFilter(is_new)


def entropy_from(seed: int | None) -> Callable[[], Randomness]:
    uses = count()
    return Randomness if seed is None else lambda: SeededRandomness(seed, "audit", next(uses))


def _play(game: Game, trials: int, name: str) -> Array:
    """Return a row of scores without the canary, and a row with it."""
    scores = np.empty((2, trials))
    began = shown = time.monotonic()
    for trial in range(trials):
        scores[:, trial] = game.score(False), game.score(True)
        if (now := time.monotonic()) - shown >= PROGRESS_SECONDS:
            done, shown = trial + 1, now
            left = math.ceil((now - began) * (trials - done) / done)
            logger.info("%s", f"{name} {done:,}/{trials:,}: about {left:,} s to go")
    return scores
