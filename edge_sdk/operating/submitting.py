"""`submit`: packaging a job on this machine, and starting it in a population of a standing host.

Whatever the host could refuse is checked before the job is compiled, where it can be known by then.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.errors import EdgeError
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.local import filter_guarantee
from device_runtime.privacy.modes import guarantee_of
from device_runtime.privacy.policy import PrivacyPolicy
from edge_sdk.bundling import config_of
from edge_sdk.extras import require_host
from edge_sdk.job import Job
from edge_sdk.job.settings import WeightsSettings, naming
from edge_sdk.operating.downloading import download_run
from edge_sdk.operating.keys import current_key
from edge_sdk.privacy.weaker import how_weaker
from edge_sdk.results import SubmitResult
from edge_sdk.serving import PreparedJob, check_keep_versions, prepare
from host import figures, home
from host.service.admin_client import Facts, HostClient
from host.service.standing import submission
from host.service.standing.host import require_above
from host.store.names import BUNDLE, COLUMNS, MODEL

logger = logging.getLogger(__name__)

_KEEP_RULES = f"To encode as that job did, set `columns` to the {COLUMNS} of its `edge-sdk admin HOST download`"


class Start(NamedTuple):
    """An earlier job's model, in a file on this machine."""

    job: Facts
    version: int
    weights: Path
    manifest: Manifest

    def __str__(self) -> str:
        return f"version {self.version:,} of {_name_of(self.job)}"


def submit_job(
    job: Job,
    host: HostClient,
    name: str,
    *,
    key: Path | None,
    bundle: Path | None,
    keep_versions: int,
    with_test: bool,
    start_from: str | None,
) -> SubmitResult:
    check_keep_versions(keep_versions)
    if bundle and start_from is not None:
        raise EdgeError("a bundle holds its starting weights, signed; leave out either --bundle or --start-from")
    if job.tracking.tensorboard or job.tracking.mlflow:
        logger.warning("A standing host feeds no tracker, so the job's `tracking` is not used")
    population = host.population(name).status()
    if bundle:
        _require_signer(bundle, population)
    else:
        _require_floor(job, job.guarantee or filter_guarantee(config_of(job)), population)
    key = current_key(population, key) if key or not bundle else home.kept_key(population["signer"])
    with nullcontext() if start_from is None else _earlier_model(host, start_from) as start:
        if not bundle:
            logger.info("Compiling the model and checking it against PyTorch")
        prepared = _prepare(job, bundle, key, start, with_test=with_test)
    _require_floor(job, guarantee := prepared.settings.guarantee, population)
    if not population["floor"]:
        _warn_if_weaker(guarantee, host.jobs(name))
    if start:
        _warn_of_inheritance(guarantee, start, population)
        if prepared.bundle.manifest.encodings != start.manifest.encodings:
            logger.warning(
                f"This job encodes its columns otherwise than {start}, whose weights it takes. {_KEEP_RULES}"
            )
    graph, why_no_graph = _graph_of(prepared, key)
    keys = submission.Submission(
        identity=prepared.settings.identity, keep_versions=keep_versions, why_no_graph=why_no_graph
    )
    if examples := prepared.test.size() if prepared.test else 0:
        sent = figures.count(examples, "test example")
        logger.info(f"Sending the job with its {sent}, which the host keeps; --no-test-data leaves them out")
    with tempfile.TemporaryFile() as file:
        submission.pack(file, keys, prepared.bundle, graph, prepared.test)
        status = host.population(name).command("jobs", body=file)
    if why_no_graph:
        logger.warning(f"The job trains, but cannot be promoted, since {why_no_graph}")
    started_from = {"job": start.job["id"], "version": start.version} if start else None
    return SubmitResult(status["id"], status["name"], population["name"], examples, started_from, why_no_graph)


def _require_signer(bundle: Path, population: Facts) -> None:
    if (signer := Bundle(bundle).signer) != (trusted := population["signer"]):
        raise EdgeError(
            f"{bundle} is signed by the key {signer}, but the population's devices trust only {trusted}; "
            f"package the job again with --key {home.kept_key(trusted) or 'and the file of that key'}"
        )


def _require_floor(job: Job, guarantee: Guarantee | None, population: Facts) -> None:
    floor = population["floor"] and PrivacyPolicy(**population["floor"])
    with naming(job.origin):
        require_above(floor, guarantee, job.eligibility, job.federation.rounds)


@contextmanager
def _earlier_model(host: HostClient, wanted: str) -> Iterator[Start]:
    """Download the model that `JOB[:VERSION]` names, for as long as the block lasts."""
    name, colon, number = wanted.rpartition(":")
    has_version = colon and number.isascii() and number.isdigit()
    earlier = host.job(name if has_version else wanted)
    with tempfile.TemporaryDirectory(prefix="edge-sdk-start-") as folder:
        version = download_run(earlier, Path(folder), int(number) if has_version else None).version
        # The new job's report names the file that it started from.
        weights = Path(folder, MODEL).rename(Path(folder, f"{earlier.id}-v{version}.safetensors"))
        yield Start(earlier.status(), version, weights, Bundle(Path(folder, BUNDLE)).manifest)


def _prepare(job: Job, bundle: Path | None, key: Path | None, start: Start | None, *, with_test: bool) -> PreparedJob:
    """Prepare the job, and put a mistake that comes of `submit`'s own options in their terms."""
    if start:
        logger.info(f"Starting from {start}{', in the place of model.weights' if job.model.weights else ''}")
        job = job.replace(model=job.model.replace(weights=WeightsSettings(path=start.weights)))
    try:
        return prepare(job, bundle, key=key, with_test=with_test, earlier=start.manifest if start else None)
    except EdgeError as error:
        if start and (origin := f"model.weights ({start.weights})") in str(error):
            problem = str(error).replace(origin, str(start)).partition(". To leave tensors")[0]
            problem += f". {_KEEP_RULES}" if start.manifest.encodings else ""
            raise EdgeError(
                f"{problem}. To take a part of that model, get it with `edge-sdk admin HOST download`, and name its "
                f"{MODEL} in model.weights with `skip` or `into`"
            ) from error
        problem, asks_for_test, _ = str(error).partition("; add data.test_path")
        if asks_for_test and not with_test and job.data and job.data.has_test:
            raise EdgeError(f"{problem}; remove that key, or leave out --no-test-data") from error
        raise


def _graph_of(prepared: PreparedJob, key: Path | None) -> tuple[bytes | None, str | None]:
    """Return the job's inference graph, or else the reason why it has none."""
    if not key:
        return None, "it was submitted without the key that signs its inference graph; submit it with --key"
    try:
        require_host()
    except EdgeError:
        return None, "it was submitted without PyTorch, which makes its inference graph; submit it with the host extra"
    from edge_sdk.exporting import inference_graph_of

    try:
        return inference_graph_of(prepared.bundle, home.signing_key(key), prepared.settings.identity.plugins), None
    except EdgeError as error:
        return None, str(error)


def _warn_if_weaker(guarantee: Guarantee | None, earlier: Sequence[Facts]) -> None:
    for job in reversed(earlier):
        if lack := how_weaker(guarantee, _guarantee_in(job)):
            logger.warning(
                f"This job is less private than the population's earlier {_name_of(job)}: it {lack}. The population "
                "has no privacy floor, so its devices will train it unless their own policy declines it"
            )
            return


def _warn_of_inheritance(guarantee: Guarantee | None, start: Start, population: Facts) -> None:
    if start.version and (lack := how_weaker(_guarantee_in(start.job), guarantee)):
        logger.warning(
            f"This job's guarantee covers only its own updates. It starts from {start}, which {lack}, so its "
            "models can still reveal what that job learned"
        )
    if start.job["population"] != population["name"]:
        logger.warning(f"This population's devices will get a model of the population {start.job['population']!r}")


def _guarantee_in(job: Facts) -> Guarantee | None:
    return guarantee_of(**job["guarantee"]) if job.get("guarantee") else None


def _name_of(job: Facts) -> str:
    return f"job {job['id']} ({job['name']!r:.60})"
