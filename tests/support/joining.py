"""One small job for the join page's tests, packaged once and then varied without the compiler."""

import json
from contextlib import contextmanager
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import edge_sdk
from device_runtime.bundle.archive import TRAIN_CONFIG, Bundle, write_bundle
from device_runtime.bundle.planning import plan_of
from tests.support.fleets import train_config, write_job
from tests.support.service import serving

NAME = "<img src=x onerror=alert(1)> & walks"
COLUMNS = ("pace", "sway", "tilt", "lift")
CLASSES = ("<b>run</b>", "sit", "walk")
TRAINER = {"epoch": 3, "shuffle": False}


def examples(seed, rows=21):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype("float32")
    return x, np.array(CLASSES)[x[:, :3].argmax(1)]


def table(x, labels, header=(*COLUMNS, "activity")):
    rows = [header, *((*map(str, row), label) for row, label in zip(x, labels, strict=True))]
    return "".join(",".join(row) + "\n" for row in rows).encode()


def upload(content, name="diary.csv"):
    """As Playwright takes a file."""
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


@cache
def packaged(root):
    folder = root / "joining"
    data = {"path": "rows.csv", "label": "activity", "partition": {"type": "iid", "clients": 2}}
    job = write_job(folder, name=NAME, plugins=[], data=data, train=train_config(**TRAINER))
    (folder / "rows.csv").write_bytes(table(*examples(0)))
    return Bundle(edge_sdk.package(job, folder / "job.edge", engines="onnx"))


@contextmanager
def job_served(tmp_path, *, config=None, privacy=None, eligibility=None, edit=lambda files: None, keys=None, **options):
    """`config` is for `train_config`, `keys` are the manifest's, and `edit` may change the bundle's files."""
    bundle = packaged(tmp_path.parent)
    files = {name: bytes(bundle.read(name)) for name in bundle.manifest.files}
    train = train_config(**TRAINER | (config or {}))
    files[TRAIN_CONFIG] = json.dumps(train).encode()
    edit(files)
    manifest = bundle.manifest.replace(plan=plan_of(train), privacy=privacy, eligibility=eligibility, **keys or {})
    write_bundle(tmp_path / "given.edge", manifest, files, Ed25519PrivateKey.generate())
    with serving(tmp_path, **options) as peer:
        yield peer
