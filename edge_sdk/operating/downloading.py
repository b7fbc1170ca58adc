"""`admin download`: a job's results, from its host into a folder that `export` and `report` can read."""

import logging
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from device_runtime.bundle.archive import Bundle
from device_runtime.errors import EdgeError
from device_runtime.files import replacing
from host.service.admin_client import JobClient
from host.service.download import Origin
from host.store.columns import write_columns
from host.store.names import BEST, BUNDLE, DATABASE, HISTORY, MODEL, ORIGIN, REGISTRY, REPORT, TABLE, explaining_faults

logger = logging.getLogger(__name__)

_FILES = (ORIGIN, BUNDLE, HISTORY, REPORT, MODEL)
"""All that is taken from the zip, in an order that leaves no model beside another's bundle, and can be repeated."""
_OUTDATED = (MODEL, BEST, TABLE)


def download_run(job: JobClient, out: Path, version: int | None, *, overwrite: bool = False) -> Origin:
    """Write the results to the folder `out`. Nothing there changes until all of them have arrived intact."""
    with explaining_faults(out):
        earlier = _check_destination(out, job.id, overwrite=overwrite)
        beside = next(folder for folder in (out, *out.parents) if folder.exists())
        with tempfile.TemporaryFile(dir=beside) as file:
            job.download(version, file)
            try:
                with zipfile.ZipFile(file) as archive:
                    origin = _verified(archive)
                    _unpack(archive, out)
            except (EOFError, KeyError, RuntimeError, ValidationError, zipfile.BadZipFile):
                raise EdgeError("the download arrived damaged, or is from a later release; try again") from None
    if earlier and earlier.version != origin.version:
        logger.warning(f"{out} held version {earlier.version:,} of this job, and now holds version {origin.version:,}")
    return origin


def _check_destination(out: Path, job: str, *, overwrite: bool) -> Origin | None:
    """Refuse a place that has other results. Return the earlier download of the same job, if that is what it has."""
    if out.exists() and not out.is_dir():
        raise EdgeError(f"{out} is a file, and a download needs a folder; choose another path")
    if (out / DATABASE).exists() or (out / REGISTRY).exists():
        raise EdgeError(f"{out} is a run's or a host's own folder, so it was left alone; choose another folder")
    with suppress(OSError, ValidationError):
        if (earlier := Origin.model_validate_json((out / ORIGIN).read_bytes())).job == job:
            return earlier
    if not overwrite and (taken := [name for name in (*_OUTDATED, *_FILES) if (out / name).exists()]):
        raise EdgeError(f"{out} has a {taken[0]} that is not this job's; choose another folder, or pass --overwrite")
    return None


def _verified(archive: zipfile.ZipFile) -> Origin:
    is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
    if is_compressed or not set(_FILES) <= set(archive.namelist()) or archive.testzip():
        raise zipfile.BadZipFile
    return Origin.model_validate_json(archive.read(ORIGIN))


def _unpack(archive: zipfile.ZipFile, out: Path) -> None:
    for name in _OUTDATED:
        (out / name).unlink(missing_ok=True)
    for name in _FILES:
        with archive.open(name) as source, replacing(out / name) as copy:
            shutil.copyfileobj(source, copy)
    write_columns(out, Bundle(out / BUNDLE).manifest)
