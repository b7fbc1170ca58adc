"""The Python interface, which the commands call too. Everything heavy is imported on first use."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from device_runtime.errors import EdgeError, suggest
from edge_sdk.extras import HOST_MODULES, SERVICE_MODULES, installed_engines, require_host
from edge_sdk.results import AnalysisResult, ExportResult, JobFailed, RunResult, SubmitResult, SweepResult, result_in

if TYPE_CHECKING:
    from device_runtime.privacy.policy import PrivacyPolicy
    from edge_sdk.emulator.backends.base import Backend
    from edge_sdk.job import Job
    from edge_sdk.job.loading import Draft

AnyPath = str | PathLike[str]
OnRound = Callable[[dict[str, Any]], object]


def package(
    job: AnyPath | Job | None = None,
    out: AnyPath = "model.edge",
    *,
    engines: str | Sequence[str] | None = None,
    key: AnyPath | None = None,
    **keys: Any,
) -> Path:
    """Compile a job into a signed bundle at `out`, and return that path.

    Give a job file, or its keys as keywords, or both. `engines` defaults to all that are installed, and `key`, an
    Ed25519 PEM file, to your own, which is made on first use. A mistake raises `EdgeError`.
    """
    loaded = load(job, keys)
    from device_runtime.files import replacing
    from edge_sdk.bundling import bundle_for
    from edge_sdk.job.data import load_data

    path, chosen = _bundle_path(out), _engines(engines)
    data = load_data(loaded) if loaded.data else None
    bundle = bundle_for(loaded, data, chosen, _path(key))
    if data:
        data.fit(bundle.manifest)  # A bundle that its own job's data cannot feed should never reach a phone.
    with bundle.path.open("rb") as cached, replacing(path) as copy:
        shutil.copyfileobj(cached, copy)
    return path


def emulate(
    job: AnyPath | Job | None = None,
    out: AnyPath | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
    backend: Backend | None = None,
    on_round: OnRound | None = None,
    **keys: Any,
) -> RunResult:
    """Train a job on emulated devices, in the folder `out` or else a new temporary one.

    Give a job file, or its keys as keywords, or both. A run of the same job in `out` resumes, unless `overwrite`.
    `progress` goes to standard error. A `backend` supplies workers of your own. `on_round` is given each round's
    record, as in `history`, once it is saved; if it raises, the run warns and goes on. Ctrl-C during training returns
    the run so far. A mistake raises `EdgeError`.
    """
    loaded = load(job, keys)
    from edge_sdk.emulator.run import run_emulation
    from edge_sdk.progress import watching
    from edge_sdk.trackers.feeding import Trackers
    from edge_sdk.tracking import Tracked, Tracker

    with Trackers([loaded]) as trackers, _run_folder(out) as folder, watching(shown=progress) as display:
        feed = trackers.feed(loaded, folder)
        observer = Tracked(display, tracker := Tracker(on_round, feed.begin))
        summary = run_emulation(loaded, folder, overwrite=overwrite, observer=observer, backend=backend)
        feed.end(summary.stopped, summary.rounds)
    tracker.conclude(summary.rounds, summary.metrics)
    return result_in(folder, summary)


def sweep(
    job: AnyPath | Draft | None = None,
    out: AnyPath | None = None,
    *,
    over: Mapping[str, Any] | None = None,
    trials: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    backend: Backend | None = None,
    **keys: Any,
) -> SweepResult:
    """Search a job's keys on emulated devices, in the folder `out` or else a new temporary one.

    Give a job file, or its keys as keywords, or both. `over` and `trials` take the place of those keys of its `sweep`
    section. The same sweep in `out` resumes, unless `overwrite`. `progress` and `backend` are as for `emulate`. Ctrl-C
    returns the sweep so far. A mistake raises `EdgeError`, and so does a sweep in which no trial ends with a score.
    """
    drafted = draft(job, keys)
    from device_runtime.console import inert_line, tell
    from edge_sdk.sweeping.run import run_sweep

    def report(line: str) -> None:
        if progress:
            tell(inert_line(line))

    if given := {key: value for key, value in (("over", over), ("trials", trials)) if value is not None}:
        drafted.merge({"sweep": given})
    with _run_folder(out) as folder:
        return run_sweep(drafted, folder, overwrite=overwrite, tell=report, backend=backend)


@overload
def serve(job: list[Any], out: AnyPath, **options: Any) -> list[RunResult]: ...
@overload
def serve(job: AnyPath | Job | None = None, out: AnyPath = ..., **options: Any) -> RunResult: ...
def serve(
    job: AnyPath | Job | list[Any] | None = None,
    out: AnyPath = "run",
    *,
    port: int = 0,
    host: str = "127.0.0.1",
    lan: bool = False,
    bundle: AnyPath | Sequence[AnyPath] | None = None,
    public_url: str | None = None,
    tls_cert: AnyPath | None = None,
    tls_key: AnyPath | None = None,
    self_signed: bool = False,
    plain_http: bool = False,
    nvflare: bool = False,
    keep_versions: int = 10,
    overwrite: bool = False,
    progress: bool = True,
    on_round: OnRound | None = None,
    **keys: Any,
) -> RunResult | list[RunResult]:
    """Train a job on real devices, which join by the link in `out/join.txt`. Returns when it ends, or on Ctrl-C.

    Give a job file, or its keys as keywords, or both; a list of jobs gives a list of results. The other options are
    those of `edge-sdk serve`. `progress` is the log, on standard error. `on_round` is as for `emulate`, and with a
    list of jobs each record also has its `job`'s name. A mistake raises `EdgeError`, and a job that fails `JobFailed`.
    """
    bundles = [Path(bundle)] if isinstance(bundle, str | PathLike) else [Path(each) for each in bundle or ()]
    require_host(SERVICE_MODULES if bundles else HOST_MODULES)
    jobs = [load(each, keys, needs=()) for each in (job if isinstance(job, list) else [job])]
    from edge_sdk.serving import run_service
    from edge_sdk.trackers.feeding import Trackers
    from edge_sdk.tracking import Tracker
    from host.service.network import Network
    from host.service.server import folders_for

    labels = [{"job": each.name} for each in jobs] if isinstance(job, list) else [{}]
    network = Network(host, port, public_url, _path(tls_cert), _path(tls_key), self_signed, plain_http, lan)
    with Trackers(jobs) as named:
        feeds = list(map(named.feed, jobs, folders_for(Path(out), [each.name for each in jobs])))
        trackers = [Tracker(on_round, feed.begin, **each) for feed, each in zip(feeds, labels, strict=True)]
        ended = run_service(
            jobs,
            bundles,
            Path(out),
            network,
            keep_versions=keep_versions,
            overwrite=overwrite,
            logged=progress,
            nvflare=nvflare,
            trackers=trackers,
        )
        for feed, (_, summary) in zip(feeds, ended, strict=True):
            feed.end(summary.stopped, summary.rounds)
    for tracker, (_, summary) in zip(trackers, ended, strict=False):
        tracker.conclude(summary.rounds, summary.metrics)
    results = [result_in(folder, summary) for folder, summary in ended]
    failures = [(each.name, result.failure) for each, result in zip(jobs, results, strict=True) if result.failure]
    if failures:
        causes = "".join(f"the job {name!r} has failed: {failure.rstrip('.')}. " for name, failure in failures)
        raise JobFailed(causes + _how_to_retry(overwrite=overwrite), results)
    return results if isinstance(job, list) else results[0]


def host(
    out: AnyPath,
    *,
    port: int = 0,
    host: str = "127.0.0.1",
    lan: bool = False,
    public_url: str | None = None,
    tls_cert: AnyPath | None = None,
    tls_key: AnyPath | None = None,
    self_signed: bool = False,
    plain_http: bool = False,
    plugins: Sequence[AnyPath] = (),
    progress: bool = True,
) -> None:
    """Run a standing host, which keeps its populations and their jobs in the folder `out`. Returns on Ctrl-C.

    The options are those of `edge-sdk host`. `progress` is the log, on standard error. A mistake raises `EdgeError`.
    """
    require_host(SERVICE_MODULES)
    from edge_sdk.hosting import run_host
    from host.service.network import Network

    network = Network(host, port, public_url, _path(tls_cert), _path(tls_key), self_signed, plain_http, lan)
    run_host(Path(out), network, [str(plugin) for plugin in plugins], logged=progress)


def link(
    host: AnyPath,
    population: str,
    *,
    policy: AnyPath | PrivacyPolicy | None = None,
    key: AnyPath | None = None,
    out: AnyPath | None = None,
    issuer: str | None = None,
    audience: str | None = None,
    jwks: AnyPath | None = None,
    plain_http: bool = False,
) -> str:
    """Return a population's permanent link, and write it to `out` if that is given. The first call makes it.

    `host` is a host's folder, or its URL with the token in `EDGE_SDK_ADMIN_TOKEN`. The link pins the signing `key`,
    by default your own, and any `policy` as a privacy floor. With `issuer`, `audience` and the file `jwks`, only
    signed-in users enrol. A mistake raises `EdgeError`.
    """
    require_host(SERVICE_MODULES)
    from device_runtime.privacy.policy import PrivacyPolicy
    from edge_sdk.operating.jwks import sign_in_of
    from edge_sdk.operating.linking import link_population
    from host.service.admin_client import HostClient

    floor = PrivacyPolicy.load(policy) if isinstance(policy, str | PathLike) else policy
    sign_in = sign_in_of(issuer, audience, _path(jwks))
    client = HostClient(host, plain_http=plain_http).population(population)
    return link_population(client, floor, _path(key), sign_in, _path(out))


def submit(
    job: AnyPath | Job | None = None,
    *,
    to: AnyPath,
    population: str,
    key: AnyPath | None = None,
    bundle: AnyPath | None = None,
    keep_versions: int = 10,
    test_data: bool = True,
    start_from: str | None = None,
    plain_http: bool = False,
    **keys: Any,
) -> SubmitResult:
    """Package a job, and start it in a population of the host `to`, which is named as for `link`.

    Give a job file, or its keys as keywords, or both. The job's test data goes to the host, unless you turn
    `test_data` off. `start_from` is an earlier job on that host, as `JOB` or `JOB:VERSION`. The other options are those
    of `edge-sdk submit`. A mistake raises `EdgeError`.
    """
    require_host(HOST_MODULES if bundle is None else SERVICE_MODULES)
    loaded = load(job, keys, needs=())
    from edge_sdk.operating.submitting import submit_job
    from host.service.admin_client import HostClient

    return submit_job(
        loaded,
        HostClient(to, plain_http=plain_http),
        population,
        key=_path(key),
        bundle=_path(bundle),
        keep_versions=keep_versions,
        with_test=test_data,
        start_from=start_from,
    )


def analyze(
    job: AnyPath | Job | None = None,
    out: AnyPath | None = None,
    *,
    to: AnyPath | None = None,
    population: str | None = None,
    overwrite: bool = False,
    key: AnyPath | None = None,
    plain_http: bool = False,
    **keys: Any,
) -> AnalysisResult:
    """Find private statistics of the devices' columns, and write them to the folder `out` or else a new temporary one.

    Give a job file, or its keys as keywords, or both. It needs no model. The devices are emulated, unless `to` names a
    host, as for `link`, and `population` one of its populations. The call then waits for their answers, and if it is
    made again with the same `out`, it goes on without asking anything twice. A mistake raises `EdgeError`.
    """
    loaded = load(job, keys, for_analysis=True)
    if (to is None) != (population is None):
        raise EdgeError("to ask real devices, give both --to HOST and --population NAME; to emulate, give neither")
    if to is None and loaded.data is None:
        raise EdgeError(f"{loaded.origin} has no data to emulate; add a `data` section, or give --to and --population")
    from edge_sdk.analytics.fleets import EmulatedFleet, Fleet, HostedFleet
    from edge_sdk.analytics.passes import Terms
    from edge_sdk.analytics.run import run_analysis
    from host.service.admin_client import HostClient

    def fleet_for(terms: Terms) -> Fleet:
        if to is None or population is None:
            return EmulatedFleet(loaded, terms)
        host = HostClient(to, plain_http=plain_http)
        return HostedFleet(loaded, terms, host, population, _path(key), folder, overwrite=overwrite)

    with _run_folder(out) as folder:
        found = run_analysis(loaded, folder, fleet_for, is_emulated=to is None, overwrite=overwrite)
    return AnalysisResult(**found.model_dump(mode="json"), columns=found.rules, folder=folder)


def export(
    run: AnyPath,
    out: AnyPath,
    *,
    format: str,
    best: bool = False,
    version: int | None = None,
    int8: bool = False,
    max_batch: int | None = None,
    transforms: bool = True,
    skip: str | Sequence[str] = (),
) -> ExportResult:
    """Write the trained model of the folder `run` to `out`, as `onnx`, `executorch`, `pytorch`, `numpy` or `keras`.

    As `peft`, `out` is a folder for the adapter of a model that `peft.get_peft_model` made.
    `best` takes the version that scored best, and not the last. `version` takes any that the run keeps.
    `int8` stores a program's weights in a quarter of the room, and `max_batch` bounds an ExecuTorch one's batch.
    A program applies the trainer's `transforms` as evaluation does, unless you turn that off.
    `skip` names layers to leave out of a `keras` file.
    Nothing is written unless it passes its check. A mistake raises `EdgeError`.
    """
    require_host()
    from edge_sdk.exporting import export_run

    return export_run(
        Path(run),
        Path(out),
        format,
        best=best,
        version=version,
        int8=int8,
        max_batch=max_batch,
        with_transforms=transforms,
        skip=[skip] if isinstance(skip, str) else skip,
    )


def load(
    job: AnyPath | Job | None,
    keys: Mapping[str, Any],
    overrides: Sequence[str] | None = None,
    needs: tuple[str, ...] = HOST_MODULES,
    *,
    for_analysis: bool = False,
) -> Job:
    """Load a job from its file, keywords and `--set` strings. A job that is loaded already is returned as it is."""
    require_host(needs)
    from edge_sdk.job import Job, load_job

    if isinstance(job, Job):
        return job
    return load_job(Path(job) if isinstance(job, PathLike) else job, keys, overrides or (), for_analysis=for_analysis)


def draft(job: AnyPath | Draft | None, keys: Mapping[str, Any], overrides: Sequence[str] = ()) -> Draft:
    """Gather a job's keys as `load` does, but leave them open to change."""
    require_host()
    from edge_sdk.job.loading import Draft, draft_of

    return job if isinstance(job, Draft) else draft_of(Path(job) if isinstance(job, PathLike) else job, keys, overrides)


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)


def _how_to_retry(*, overwrite: bool) -> str:
    return (
        "The last good version is saved. Once the cause is mended, run the same command again"
        f"{', without --overwrite' if overwrite else ''}. A failed job may change its learning rates, its guard and "
        "round_timeout; for any other change, start again with --overwrite"
    )


def _bundle_path(out: AnyPath) -> Path:
    path = Path(out)
    if path.is_dir():
        raise EdgeError(f"{path} is a folder; name the bundle itself, such as {path / 'model.edge'}")
    if path.suffix != ".edge" and path.is_file():
        raise EdgeError(f"{path} exists and is not named like a bundle, so it was left alone; end the name in .edge")
    return path


def _engines(wanted: str | Sequence[str] | None) -> list[str]:
    from device_runtime.engines import ENGINES

    if wanted is None:
        return installed_engines()
    names = [name.lower() for name in (wanted.replace(",", " ").split() if isinstance(wanted, str) else wanted)]
    for name in names or [""]:
        if name not in ENGINES:
            raise EdgeError(f"engines: unknown engine {name!r}; {suggest(name, ENGINES)}")
    return [engine for engine in ENGINES if engine in names]


@contextmanager
def _run_folder(out: AnyPath | None) -> Iterator[Path]:
    if out is not None:
        yield Path(out)
        return
    folder = Path(tempfile.mkdtemp(prefix="edge-sdk-run-"))
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # The caller never learns its name.
        raise
