"""`serve`: from jobs to a running service, with each job compiled now or matched to a given bundle."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import as_written
from device_runtime.engines import ENGINES
from device_runtime.errors import EdgeError
from device_runtime.interfaces import Dataset
from device_runtime.interrupts import stop_requests
from device_runtime.specs import MetricSpec
from edge_sdk.bundling import bundle_for, check_without_plugins, config_of, manifest_of_run, uploads_of_run
from edge_sdk.job import Job, JobError
from edge_sdk.job.columns import written_encodings
from edge_sdk.job.data import JobData, load_data, load_test
from edge_sdk.job.identity import identity_of
from edge_sdk.job.settings import naming
from edge_sdk.job.user_code import components_for
from edge_sdk.privacy.outlook import Outlook, parameters_in
from edge_sdk.privacy.packaged import check_uploads, with_noise_of, with_noise_of_run
from edge_sdk.scoring import check_metrics, digest_of, scorecard_of, warn_of_local_tensors
from edge_sdk.tracking import Tracker
from host.records import RunSummary
from host.rounds.private_scores import DEFAULT_SHARE
from host.service.logs import log, logging_to
from host.service.network import Network
from host.service.offer import HOST_ENGINE, Offer, host_model, settings_for
from host.service.server import Server
from host.service.status import JobSettings
from host.settings import Federation
from host.store.identity import changes, compression_of, device_of, eligibility_of, privacy_of

logger = logging.getLogger(__name__)


def run_service(
    jobs: Sequence[Job],
    bundles: Sequence[Path],
    out: Path,
    network: Network,
    *,
    keep_versions: int,
    overwrite: bool,
    logged: bool,
    nvflare: bool,
    trackers: Sequence[Tracker] = (),
) -> list[tuple[Path, RunSummary]]:
    """Serve until every job has ended, or until Ctrl-C or SIGTERM. Return each job's folder and summary."""
    if not jobs:
        raise EdgeError("there is no job to serve; name at least one")
    if bundles and len(bundles) != len(jobs):
        raise EdgeError(
            f"--bundle: {len(bundles)} given for {len(jobs)} jobs; give one for each job, in order, or none"
        )
    check_keep_versions(keep_versions)
    screen = sys.stderr if logged else None
    server = Server(out, [job.name for job in jobs], network, overwrite=overwrite, screen=screen, nvflare=nvflare)
    with logging_to(sys.stderr) if logged else nullcontext(), server:
        offers = [
            offer_of(job, given, keep_versions, tracker, None if overwrite else folder)
            for job, given, folder, tracker in zip_longest(jobs, bundles, server.folders, trackers)
        ]
        with stop_requests(server.stop):
            return list(zip(server.folders, server.run(offers), strict=True))


def check_keep_versions(count: int) -> None:
    if not 1 <= count < 2**31:
        raise EdgeError(f"--keep-versions should be 1 or more, and below {2**31:,}, not {count}")


class PreparedJob(NamedTuple):
    """A job that has been checked, with all that a host needs of it."""

    bundle: Bundle
    test: Dataset | None
    settings: JobSettings


def offer_of(
    job: Job, given: Path | None, keep_versions: int, tracker: Tracker | None = None, run: Path | None = None
) -> Offer:
    """Prepare a job for serving, with the bundle `given` or a new one. It resumes any run in the folder `run`."""
    bundle, _, settings = prepare(job, given, run=run)
    return Offer(bundle, replace(settings, keep_versions=keep_versions, on_round=tracker.tell if tracker else None))


def prepare(
    job: Job,
    given: Path | None,
    *,
    run: Path | None = None,
    key: Path | None = None,
    with_test: bool = True,
    earlier: Manifest | None = None,
) -> PreparedJob:
    """Compile a job and sign it with `key`, unless its bundle is `given`, and check all that a host would rely on.

    The job keeps what was learnt of its columns by the `run`, or by the `earlier` job whose model it starts from.
    """
    if given:
        bundle = _open_bundle(job, given)
        data = _data_if_needed(job, bundle.manifest)
        test = _test_beside_bundle(job, data, bundle.manifest) if with_test else None
    else:
        job = with_noise_of_run(run, job) if run else job
        data = load_data(job, earlier or manifest_of_run(run)) if job.data else None
        bundle = _compile(job, data, key, run)
        fitted = data.fit(bundle.manifest) if data else None
        test = fitted.test if fitted and with_test else None
    # A host that scores nothing can serve a bundle without the plugins that only its devices run.
    if lacks_plugins := bool(given and not test and not all(map(_is_here, job.plugins))):
        job = job.replace(plugins=tuple(filter(_is_here, job.plugins)) if job.federation.has_own_parts else ())
    components = components_for(job)
    if lacks_plugins:
        check_without_plugins(job)
    config = None if lacks_plugins else config_of(job)
    identity = identity_of(job, _federation(job, data), None).replace(test_data=digest_of(test) if test else None)
    scorecard, model = scorecard_of(job, bundle.manifest, components), host_model(bundle)
    check_metrics(job, model, config if HOST_ENGINE in bundle.manifest.engines else None, scorecard, test)
    warn_of_local_tensors(job, test)
    with naming(job.origin):
        settings = settings_for(identity, bundle, components, test, has_plugins=not lacks_plugins)
    guarantee = settings.guarantee
    if given:
        check_uploads(job, model, is_noised=bool(guarantee and guarantee.is_noised), resumed=uploads_of_run(run))
    if guarantee:  # The real fleet may be larger than the job's data.
        Outlook(guarantee, identity.federation, parameters_in(bundle.manifest), None).announce()
    return PreparedJob(bundle, test, settings)


def _compile(job: Job, data: JobData | None, key: Path | None, run: Path | None) -> Bundle:
    log("compiling", name=job.name)
    engines = [engine for engine in ENGINES if engine in (HOST_ENGINE, job.emulator.engine)]
    return bundle_for(job, data, engines, key, run=run)


def _open_bundle(job: Job, path: Path) -> Bundle:
    bundle = Bundle(path)
    if not bundle.manifest.engines:
        raise JobError(f"{path} is of a model that does not compile, so no device can run it; use `edge-sdk emulate`")
    was: dict[str, Any] = {"train": bundle.train_config} | privacy_of(bundle.manifest.privacy)
    now: dict[str, Any] = {"train": job.train} | privacy_of(with_noise_of(bundle, job).guarantee)
    was, now = was | compression_of(bundle.manifest.compression), now | compression_of(job.compression)
    was, now = was | eligibility_of(bundle.manifest.eligibility), now | eligibility_of(job.eligibility)
    was, now = was | device_of(bundle.manifest.device), now | device_of(job.device)
    was["evaluation"] = _asked_of_devices(bundle.manifest.holdout, bundle.manifest.metrics)
    now["evaluation"] = _asked_of_devices(job.evaluation.held_back, job.evaluation.devices_metrics)
    if terms := bundle.manifest.private_scores:
        was["evaluation"]["share"], now["evaluation"]["share"] = terms.share, job.evaluation.share or DEFAULT_SHARE
    if bundle.manifest.holdout_by == "time" or job.evaluation.holdout_by == "time":
        time = bundle.manifest.holdout_time
        was["evaluation"] |= {"holdout_by": bundle.manifest.holdout_by, "time_column": time and time.column}
        now["evaluation"] |= {"holdout_by": job.evaluation.holdout_by, "time_column": job.evaluation.time_column}
    if written := written_encodings(job):
        was["columns"], now["columns"] = as_written(bundle.manifest.encodings), as_written(written)
    if isinstance(job.classes, dict):
        was["classes"] = {name: each.classes for name, each in bundle.manifest.labels.items() if name in job.classes}
        now["classes"] = job.classes
    elif job.classes:
        was["classes"], now["classes"] = bundle.manifest.classes, job.classes
    if change := next(changes(was, now), None):
        raise JobError(
            f"{path} was not packaged from {job.origin} as it stands: {change}. "
            "Devices follow the bundle, so package the job again, or put it back as it was"
        )
    return bundle


def _asked_of_devices(holdout: float | None, metrics: Sequence[MetricSpec]) -> dict[str, Any]:
    return {"holdout": holdout, "metrics": [spec.model_dump() for spec in metrics]}


def _data_if_needed(job: Job, manifest: Manifest) -> JobData | None:
    """Load the data beside a bundle only if it decides the test set or the size of a round."""
    data = job.data
    if data and (data.test_fraction or job.federation.devices_per_round is None):
        if not all(map(_is_here, (data.path, data.test_path, data.columns))):
            return None
        if (loaded := load_data(job, manifest)).encodings != manifest.encodings:
            raise JobError(
                f"{job.origin}: data.columns: differs from the bundle's; package the job again, or put it back"
            )
        return loaded
    return None


def _test_beside_bundle(job: Job, data: JobData | None, manifest: Manifest) -> Dataset | None:
    if not job.data or not job.data.has_test:
        return None
    source = job.data.path if job.data.test_path is None else job.data.test_path
    if not _is_here(source):
        lack, fix = f"{source} does not exist", "copy it to this machine"
    elif HOST_ENGINE not in manifest.engines:
        lack, fix = f"the bundle has no program for {HOST_ENGINE}", "package the job for that engine too"
    else:
        return data.fit(manifest).test if data else load_test(job, job.data, manifest)
    if job.federation.guard:
        raise JobError(f"{job.origin}: federation.guard judges each version on the test data, but {lack}; {fix}")
    logger.warning("The model will not be scored, since %s", lack)
    return None


def _federation(job: Job, data: JobData | None) -> Federation:
    """Settle the size of a round. The job's data gives the default but no bound, since the real fleet may be larger."""
    if data and job.federation.devices_per_round is None:
        with suppress(EdgeError):
            return job.federation.for_population(len(data.eligible(job.eligibility)))
    return job.federation.replace(devices_per_round=job.federation.cohort)


def _is_here(source: object) -> bool:
    is_file = isinstance(source, Path) or (isinstance(source, str) and source.endswith(".py"))
    return not is_file or Path(str(source)).exists()
