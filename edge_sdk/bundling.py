"""From a job to its bundle, which always holds the model as the job's `build` gives it now.

No one can know all that a model's code reads, so a job is built, traced and compiled at every start. Bundles are cached
under a name that follows from their contents. When the result is one that is cached already, the packager repeats its
self-test in place of the whole check, which takes far longer.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import Encoding
from device_runtime.components import find_trainer, registry
from device_runtime.components.stats import gathers_stats, private_loss
from device_runtime.config import TrainConfig, process_train_config
from device_runtime.engines import import_engine
from device_runtime.errors import ConfigError, ConfigErrorAt
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.pipeline.private_release import check_config, require_noise_in_use
from device_runtime.privacy.local import filter_guarantee
from device_runtime.privacy.scores import PrivateScores
from device_runtime.specs import Feature
from edge_sdk.job import Job, JobError, load_plugins
from edge_sdk.job.columns import encoded_feature, settle_columns, time_column
from edge_sdk.job.conflicts import has_private_scores
from edge_sdk.job.data import JobData
from edge_sdk.job.inference import declared_feature, declared_label
from edge_sdk.job.sequences import settle_sequences
from edge_sdk.job.settings import naming
from edge_sdk.job.user_code import build_with_objective, components_for
from exporters.errors import WITHOUT_COMPILING, CompileError
from exporters.models.observed import ObservedLabel
from host.home import cache_folder, signing_key
from host.reporting.pipeline import without_plugins
from host.rounds.private_scores import terms_for
from host.store.names import RunFolderError
from host.store.recovery import intact_bundle

if TYPE_CHECKING:
    from exporters.models.step import TrainStep
    from host.packager import BundleSpec

logger = logging.getLogger(__name__)

# The cache's limits.
MAX_BYTES = 2 << 30
MAX_FILES = 200


def bundle_for(
    job: Job, data: JobData | None, engines: Sequence[str], key: Path | None = None, *, run: Path | None = None
) -> Bundle:
    """Compile a job and return its bundle, which lies in the cache, so copy it to keep it.

    `key` is a PEM file, and by default the user's own key. If the folder `run` holds a run, the bundle must be able to
    resume it.
    """
    for engine in engines:
        import_engine(engine)  # A missing library is better named before the model is built.
    build, signer = _prepare(job, data, key, run)
    from host.packager import package

    with _naming_files(job):
        return package(build(), _path_for, engines, signer)  # Only the packager holds the model, and can free it.


def bundle_and_step(job: Job, data: JobData | None, run: Path | None = None) -> tuple[Bundle, "TrainStep"]:
    """Return a job's bundle, and the step with which the torch engine trains it.

    A model that compiles gets its usual bundle, so that its run can be exported and resumed like any other. One that
    does not gets a bundle without programs.
    """
    build, signer = _prepare(job, data, None, run)
    from host.packager import package, package_uncompiled, train_step_of

    with _naming_files(job):
        spec = build()
        try:
            bundle = package(spec, _path_for, ["onnx"], signer)
        except (CompileError, ConfigError) as error:  # If PyTorch has the fault too, the next call raises it.
            bundle = package_uncompiled(spec, _new_path(), signer)
            reason = str(error).removesuffix(f". {WITHOUT_COMPILING}")
            logger.warning("PyTorch will train this job, but no phone could: %s", reason)
        return bundle, train_step_of(spec)


def _prepare(
    job: Job, data: JobData | None, key: Path | None, run: Path | None
) -> tuple[Callable[[], "BundleSpec"], Ed25519PrivateKey]:
    """Check all that needs no torch, and return the function that runs the job's `build`, and the signing key."""
    job, encodings = (job, data.encodings) if data else settle_columns(job, earlier=manifest_of_run(run))
    features, labels = (data.features, data.observed) if data else _declared(job, encodings)
    signer, weights = signing_key(key), job.model.weights
    _review_config(job)

    def build() -> "BundleSpec":
        from host.packager import BundleSpec, StartingWeights

        model, objective = build_with_objective(job)
        return BundleSpec(
            model=model,
            train_config=job.train,
            features=features,
            name=job.name,
            labels=labels,
            objective=objective,
            stored=data.labels if data else job.labels,
            declares_classes=bool(job.classes),
            components=load_plugins(job.plugins),
            output=job.model.output,
            weights=StartingWeights(weights.path, weights.into, weights.skip, weights.part) if weights else None,
            frozen=job.model.frozen,
            frozen_dtype=job.model.frozen_dtype,
            local=job.model.local,
            shared=job.model.shared,
            resumed_uploads=uploads_of_run(run),
            privacy=job.guarantee,
            compression=job.compression,
            eligibility=job.eligibility,
            device=job.device,
            holdout=job.evaluation.held_back,
            holdout_by=job.evaluation.holdout_by,
            holdout_time=time_column(job, encodings),
            asks_devices=bool(job.evaluation.devices),
            metrics=job.evaluation.devices_metrics,
            private_scores=partial(_private_scores, job) if has_private_scores(job) else None,
            hosts_metrics=job.evaluation.metrics,
            examples=data.sample if data else None,
            seed=job.seed,
        )

    return build, signer


def _private_scores(job: Job, manifest: Manifest) -> PrivateScores:
    with naming(job.origin):
        return terms_for(Scorecard.of(manifest, manifest.metrics, load_plugins(job.plugins)), job.evaluation)


def _declared(
    job: Job, encodings: Mapping[str, Encoding]
) -> tuple[dict[str, Feature], dict[str, ObservedLabel | None]]:
    """Return the features and the labels that a job without data declares under `inputs` and `columns`."""
    inputs = [name for name in job.inputs or () if name not in (*job.labels, *job.made_features, *encodings)]
    if not inputs and not encodings:
        raise JobError(
            f"{job.origin} has neither data nor inputs, so the model's input is unknown; "
            "add one, as in `inputs: {x: {shape: [1, 28, 28], dtype: float32}}`"
        )
    features = {name: encoded_feature(job, name, encoding) for name, encoding in encodings.items()}
    features |= {name: declared_feature(job, name) for name in inputs}
    return settle_sequences(job, features, {name: declared_label(job, name) for name in job.labels})


def config_of(job: Job) -> TrainConfig:
    """Resolve and check a job's train config, with its plugins."""
    with _naming_files(job):
        config = process_train_config(job.train, registry(components_for(job)))
        find_trainer(config)
        check_config(config, job.guarantee)
        if config.mistakes:
            raise ConfigError(config.mistakes[0])
    return config


def _review_config(job: Job) -> None:
    """Check the train config before torch is imported, so that a misspelling is reported at once."""
    config = config_of(job)
    for warning in config.warnings:
        logger.warning("%s: %s", job.train_origin, warning)
    if (job.guarantee or filter_guarantee(config)) and gathers_stats(config) and not private_loss(config):
        logger.warning(
            "%s: Handler.StatsKeeper sends nothing under privacy, so the history will have no training loss; "
            "remove it, or under mode local, central or ftrl give it `private: true` for a noised one",
            job.train_origin,
        )


def check_without_plugins(job: Job) -> None:
    """Check as much as can be known of a train config whose plugins are only on the devices."""
    with _naming_files(job):
        require_noise_in_use(without_plugins(job.train))


@contextmanager
def _naming_files(job: Job) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        place = error.place if isinstance(error, ConfigErrorAt) else ()
        raise ConfigError(f"{job.origin_in_train(place)}: {error}") from error
    except CompileError as error:
        raise CompileError(f"{job.origin}: {error}") from error


def _path_for(draft: Manifest) -> Path:
    """Return where a bundle is cached. Its manifest holds its signer, and a hash of each of its files."""
    return _with_room(hashlib.sha256(draft.model_dump_json().encode()).hexdigest()[:32])


def _new_path() -> Path:
    """Return a fresh path for a bundle without programs, whose contents do not say what its model computes."""
    return _with_room(secrets.token_hex(16))


def _with_room(name: str) -> Path:
    """Return a path in the cache, after deleting the least recently used bundles that are over its limits."""
    wanted, total = cache_folder() / f"{name}.edge", 0
    with suppress(OSError):  # Another process may be doing the same.
        if wanted.exists():
            wanted.touch()
        bundles = sorted(cache_folder().glob("*.edge"), key=lambda path: path.stat().st_mtime, reverse=True)
        for count, path in enumerate(bundles):
            total += path.stat().st_size
            if path != wanted and (total > MAX_BYTES or count >= MAX_FILES):
                path.unlink()
    return wanted


def uploads_of_run(folder: Path | None) -> frozenset[str]:
    """Return the names of the tensors that devices upload in the run in `folder`, if it has one."""
    manifest = manifest_of_run(folder)
    return frozenset(spec.name for spec in manifest.weights if spec.is_uploaded) if manifest else frozenset()


def manifest_of_run(folder: Path | None) -> Manifest | None:
    with suppress(RunFolderError):
        return intact_bundle(folder).manifest if folder else None
    return None
