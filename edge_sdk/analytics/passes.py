"""A pass of an analysis as an ordinary job: one round, whose model is one tensor of counts that starts at zero.

So a pass goes through the coordinator, the secure sum, the noise, the ledger and the policy as any training job does.
Its first version is the noised mean of the devices' counts, and that is all that an analysis ever reads of it.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import tensors
from device_runtime.bundle import archive
from device_runtime.bundle.archive import Bundle, write_bundle
from device_runtime.bundle.manifest import BATCH, TALLY, Manifest, Program, Slot, Stage
from device_runtime.bundle.planning import plan_of
from device_runtime.components.tally import COUNTS
from device_runtime.engines.self_test import SelfTest
from device_runtime.privacy.accounting import epsilon_for, mu_for
from device_runtime.privacy.guarantee import SLACK, Guarantee
from device_runtime.privacy.local import filter_guarantee
from device_runtime.privacy.secagg.messages import SecureTerms
from device_runtime.specs import Feature, Weight
from edge_sdk.analytics.statistics import Spent
from edge_sdk.analytics.survey import Pass, Sums
from edge_sdk.job import Job, JobError
from edge_sdk.job.settings import naming
from host.privacy.planning import PrivacySettings, for_cohort
from host.reporting.pipeline import without_plugins
from host.settings import EvaluationSettings, Federation

INPUT = "cells"
DEFAULT_EPSILON = 1.0
_ENOUGH_SURVIVORS = 100
"""By default a secure sum needs half of its devices, but no more than this, since much of a fleet is asleep."""


class Terms(NamedTuple):
    """The privacy of a whole analysis, of which each pass takes an equal share."""

    is_local: bool
    epsilon: float
    delta: float
    secure: SecureTerms | None
    passes: int

    @classmethod
    def of(cls, job: Job, passes: int) -> Self:
        """Return terms that trust the host no more than the job's own, with a secure sum unless the job says not."""
        with naming(job.train_origin):
            stated = job.privacy or filter_guarantee(without_plugins(job.train))
        if job.privacy and job.privacy.noise_multiplier and not job.privacy.epsilon:
            raise JobError(f"{job.origin}: privacy: an analysis sizes its own noise; give it an epsilon, such as 1")
        is_local = stated is not None and stated.mode in ("local", "dp_sgd")
        has_chosen = job.privacy and "secure_aggregation" in job.privacy.model_fields_set
        secure = job.privacy.secure_aggregation if job.privacy and has_chosen else None if is_local else SecureTerms()
        epsilon, delta = (stated.epsilon, stated.delta) if stated else (None, 1e-6)
        return cls(is_local, epsilon or DEFAULT_EPSILON, delta, secure, passes)

    @property
    def mu(self) -> float:
        """The μ of one pass. Squares add up, however each pass was chosen from the last (Smith and Thakurta, 2022)."""
        return mu_for(self.epsilon, self.delta) / math.sqrt(self.passes) / (1 + SLACK)

    def spent(self, passes: int) -> Spent:
        epsilon = epsilon_for(self.mu * math.sqrt(passes), self.delta)
        mode = "local" if self.is_local else "central"
        return Spent(mode=mode, epsilon=epsilon, delta=self.delta, secure_aggregation=bool(self.secure))

    def settings(self, devices: int, least_survivors: int | None = None) -> PrivacySettings:
        """Return the `privacy` section of one pass among so many devices."""
        if self.is_local:
            # A device counts all its local updates against a job's limit, and so those of earlier passes.
            noise, most = 2 / self.mu, self.passes
            return PrivacySettings(mode="local", noise_multiplier=noise, delta=self.delta, max_participations=most)
        if (secure := self.secure) and not secure.min_survivors:
            usual = min(secure.survivors_in(devices), _ENOUGH_SURVIVORS)
            secure = secure.replace(min_survivors=max(usual, least_survivors or 0))
        return PrivacySettings(
            mode="central",
            noise_multiplier=1 / self.mu,
            delta=self.delta,
            max_participations=1,
            secure_aggregation=secure,
        )


def job_for(job: Job, asked: Pass, privacy: PrivacySettings, devices: int) -> Job:
    """Return the job of one pass. Of the user's job it keeps the data, the emulator and the devices' attributes."""
    questions = [question.model_dump(mode="json", exclude_none=True) for question in asked.questions]
    tally = {"type": TALLY, "name": "tally", "args": {"questions": questions}}
    if privacy.secure_aggregation and devices < 2:
        raise JobError(f"{job.origin}: a secure sum needs two devices or more, and there is one; add devices")
    eligibility = job.eligibility and job.eligibility.attributes and job.eligibility.replace(min_examples=None)
    emulator = job.emulator.model_dump(include={"workers", "backend", "address", "seeded_noise"})
    # The masks cancel exactly, so to draw them for a whole fleet would take minutes and change no bit.
    emulator["cryptography"] = "cryptography" in job.emulator.model_fields_set and job.emulator.cryptography
    one_round = job.replace(
        name=f"{job.name}: {asked.name}",
        train={"components": [tally], "executors": {"train": "@tally"}},
        plugins=(),
        eligibility=eligibility or None,
        federation=Federation(rounds=1, devices_per_round=devices, round_timeout=job.federation.round_timeout),
        evaluation=EvaluationSettings(),
        privacy=privacy,
        compression=None,
        fleet=None,
        emulator=type(job.emulator)(**emulator),
    )
    with naming(job.origin, "privacy"):
        for_cohort(guarantee_in(one_round), one_round.federation)
    return one_round


def guarantee_in(job: Job) -> Guarantee:
    guarantee = job.guarantee
    assert guarantee
    return guarantee


def package_pass(job: Job, asked: Pass, path: Path, key: Ed25519PrivateKey) -> Bundle:
    """Write the bundle of a pass's `job`. It has no programs, since the questions are all that a device needs."""
    shape, size = asked.encoding.shape, sum(question.size for question in asked.questions)
    cells = Slot(role="feature", name=INPUT, shape=(BATCH, *shape), dtype="float32")
    nothing = Program(stages=(Stage(files={}, inputs=(cells,), outputs=()),), min_batch=1, max_batch=1)
    manifest = Manifest(
        name=job.name,
        features={INPUT: Feature(shape=shape, encoding=asked.encoding)},
        labels={},
        weights=(Weight(name=COUNTS, shape=(size,), dtype="float32", kind="shared"),),
        train=nothing,
        evaluate=nothing,
        plan=plan_of(job.train),
        lr=0,
        component_types=(TALLY,),
        privacy=job.guarantee,
        eligibility=job.eligibility,
    )
    files = {
        archive.TRAIN_CONFIG: json.dumps(job.train).encode(),
        archive.WEIGHTS: tensors.encode({COUNTS: np.zeros(size, np.float32)}),
        archive.FROZEN: tensors.encode({}),
        archive.SELF_TEST: SelfTest(cases=()).model_dump_json().encode(),
    }
    write_bundle(path, manifest, files, key)
    return Bundle(path)


def sums_in(job: Job, model: Path, updates: int) -> Sums:
    """Return the noised sum behind the model that a pass has made of so many `updates`."""
    mean = tensors.decode(model.read_bytes())[COUNTS].astype(np.float64)
    return Sums(mean * job.federation.cohort, guarantee_in(job).noise_in_sum(updates, 1, 1), updates)
