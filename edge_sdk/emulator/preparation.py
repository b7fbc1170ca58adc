"""From a job to the `Plan` of its emulated run.

All that can be checked is checked before the run touches its folder, with the quick checks first.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from device_runtime.bundle.manifest import Manifest
from device_runtime.components import registry
from device_runtime.components.trainer import find_trainer
from device_runtime.config import TrainConfig, process_train_config
from device_runtime.engines.interface import Model
from device_runtime.interfaces import Dataset
from device_runtime.metrics.scorecard import ACCURACY, Scorecard
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.tensors import Tensors
from edge_sdk.bundling import manifest_of_run
from edge_sdk.emulator.conditions import Conditions, Workload
from edge_sdk.emulator.eligibility import eligible_devices
from edge_sdk.emulator.engines import Engine, check_devices, load_model
from edge_sdk.emulator.secagg import EmulatedSecAgg, GridSum
from edge_sdk.emulator.stacks import stack_of
from edge_sdk.emulator.tree import Stack
from edge_sdk.emulator.worker import CollectUpdates, FleetSetup, Folding, Seeds
from edge_sdk.job import Job, JobError, load_plugins
from edge_sdk.job.data import JobData, load_data
from edge_sdk.job.identity import identity_of
from edge_sdk.job.settings import naming
from edge_sdk.privacy.outlook import Outlook, parameters_in
from edge_sdk.scoring import check_metrics, rules_of, scorecard_of
from edge_sdk.tracking import Observer
from host.aggregation.mean import Mean
from host.aggregation.server_update import ServerUpdate
from host.privacy.planning import for_cohort
from host.records import PROTECTS_NOBODY, RoundRecord, SeededNoise, seeded_noise_in
from host.reporting.pipeline import PipelineFacts, bytes_per_round, describe_pipeline
from host.rounds.monitor import Rules
from host.scoring import score
from host.settings import Federation
from host.store.identity import JobIdentity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A job that has proved valid, with its data loaded and its model compiled."""

    identity: JobIdentity
    model: Model
    config: TrainConfig
    pipeline: PipelineFacts
    outlook: Outlook | None
    server_update: ServerUpdate
    fleet: FleetSetup
    conditions: Conditions
    test: Dataset | None
    scorecard: Scorecard
    rules: Rules
    stack: Stack
    """The stack of a full cohort."""
    wants_baseline: bool
    secure: EmulatedSecAgg | None = None

    @property
    def federation(self) -> Federation:
        return self.identity.federation

    @property
    def guarantee(self) -> Guarantee | None:
        return self.pipeline.guarantee

    def seeded_noise(self, history: Sequence[RoundRecord]) -> SeededNoise:
        """Return the mark for the rounds after `history`. Noise that was once seeded stays in every later model."""
        is_seeded = self.guarantee and self.guarantee.is_noised and not self.identity.secret_noise
        return PROTECTS_NOBODY if is_seeded else seeded_noise_in(history)

    def score(self, weights: Tensors) -> dict[str, float] | None:
        return None if self.test is None else score(self.model, self.config, self.scorecard, self.test, weights)


def prepare(
    job: Job, observer: Observer, run: Path | None = None, *, packaged: tuple[JobData, Model, Engine] | None = None
) -> Plan:
    """Check, load and compile `job`. `run` is the folder whose run, if it has one, the job will resume.

    A job that is `packaged` comes with its data, and what `load_model` would return.
    """
    check_devices(job)
    observer.stage("Loading the data")
    data = packaged[0] if packaged else load_data(job, manifest_of_run(run))
    with naming(job.origin):
        eligible = eligible_devices(job.eligibility, data)
        federation = job.federation.for_population(len(eligible))
    stack = _stack(job, federation.cohort)
    if job.emulator.baseline and job.data and not job.data.has_test:
        raise JobError(
            f"{job.origin}: emulator.baseline needs test data to compare scores on; add data.test_path or test_fraction"
        )
    observer.stage("Compiling the model")
    model, engine = packaged[1:] if packaged else load_model(job, data, run)
    bundle = model.bundle
    fleet = data.fit(bundle.manifest)
    fleet = fleet._replace(population=fleet.population.only(eligible))
    components = load_plugins(job.plugins)
    config = process_train_config(bundle.train_config, registry(components))
    pipeline, outlook = describe_pipeline(bundle.train_config, config, bundle.manifest.privacy), None
    if pipeline.guarantee:
        sizes = fleet.population.sizes
        outlook = Outlook(
            pipeline.guarantee, federation, parameters_in(bundle.manifest), len(sizes), float(sizes.mean())
        )
        outlook.require_enough_devices(job)
    server_update = ServerUpdate.of(federation, bundle.manifest, pipeline.update_terms, components)
    seeds = Seeds.of(job)
    secure = _secure(job, federation, bundle.manifest, seeds)
    scorecard = scorecard_of(job, bundle.manifest, components)
    check_metrics(job, model, config, scorecard, fleet.test)
    is_noised = bool(pipeline.guarantee and pipeline.guarantee.is_noised)
    return Plan(
        identity=identity_of(job, federation, data.digest).replace(secret_noise=is_noised and seeds.secret is not None),
        model=model,
        config=config,
        pipeline=pipeline,
        outlook=outlook,
        server_update=server_update,
        fleet=FleetSetup(
            bundle.path,
            engine,
            job.plugins,
            fleet.population,
            _folding(server_update, secure),
            seeds,
            use_sizing=job.emulator.use_sizing,
            use_caching=job.emulator.use_caching,
        ),
        conditions=_conditions(job, bundle.manifest, config),
        test=fleet.test,
        scorecard=scorecard,
        rules=rules_of(job, federation, scorecard, fleet.test),
        stack=stack,
        wants_baseline=job.emulator.baseline,
        secure=secure,
    )


def _secure(job: Job, federation: Federation, manifest: Manifest, seeds: Seeds) -> EmulatedSecAgg | None:
    if not (manifest.privacy and (terms := manifest.privacy.secure_aggregation)):
        return None
    with naming(job.origin, "privacy"):
        for_cohort(manifest.privacy, federation)  # A small population makes a smaller cohort than the job foresaw.
    return EmulatedSecAgg(terms, manifest.fixed_point, seeds, job.emulator.cryptography)


def _folding(server_update: ServerUpdate, secure: EmulatedSecAgg | None) -> Folding:
    if secure:
        return GridSum(encoding=secure.encoding)
    accumulator = server_update.accumulator
    return accumulator if isinstance(accumulator, Mean) else CollectUpdates(server_update.layout)


def _stack(job: Job, cohort: int) -> Stack:
    if job.federation.devices_per_round is None and (default := job.emulator.default_num_clients) not in (0, cohort):
        logger.warning(
            f"emulator.default_num_clients is not used, since a run always knows its cohort, which is {cohort:,}. "
            f"For {default:,}, set federation.devices_per_round"
        )
    return stack_of(job, cohort)


def _conditions(job: Job, manifest: Manifest, config: TrainConfig) -> Conditions:
    if job.fleet and job.fleet.target_accuracy and ACCURACY not in Scorecard.of(manifest).sizes:
        raise JobError(
            f"{job.origin}: fleet.target_accuracy: this job's outputs are not the scores of classes, so it has no "
            "accuracy; remove it, or have an objective return one"
        )
    if job.fleet and any(weight.by_row for weight in manifest.weights):
        logger.warning(
            "The fleet's times and bytes are those of whole embedding tables. Real devices move only the rows that "
            "change, so take them as upper bounds"
        )
    traffic = bytes_per_round(manifest)
    return Conditions(job.seed, job.fleet, Workload(find_trainer(config).epoch, traffic["down"], traffic["up"]))
