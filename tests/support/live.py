"""Served jobs without a compiler or a network: a bundle that has weights and no program, and devices played by hand."""

import asyncio
import secrets
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import tensors
from device_runtime.bundle.archive import FROZEN, TRAIN_CONFIG, WEIGHTS, Bundle, write_bundle
from device_runtime.bundle.manifest import Manifest, Program, Stage
from device_runtime.bundle.planning import plan_of
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.protocol.abilities import PRIVACY_ABILITIES
from device_runtime.protocol.messages import Enrolment, Report, pack_upload
from device_runtime.specs import Feature, Label, Weight
from host.privacy.statement import Statement
from host.reporting.pipeline import PipelineFacts
from host.rounds.monitor import Rules
from host.service.errors import Refused
from host.service.job import ServedJob
from host.service.status import JobSettings
from host.settings import Federation
from host.store.identity import JobIdentity

CONFIG = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer"}]}
SHAPES = {"w": (3, 4), "b": ()}


def bare_bundle(path, shapes=SHAPES, privacy=None, compression=None, tables=()):
    """Its weights start at zero, and it has a new signer every time."""
    program = Program(stages=(Stage(files={"onnx": "none"}, inputs=(), outputs=()),), min_batch=1, max_batch=1)
    manifest = Manifest(
        name="bare",
        features={"x": Feature(shape=(1,))},
        labels={"y": Label(name="y", shape=(), dtype="float32", kind="value")},
        weights=tuple(
            Weight(name=name, shape=shape, dtype="float32", kind="shared", by_row=name in tables)
            for name, shape in shapes.items()
        ),
        train=program,
        evaluate=program,
        plan=plan_of(CONFIG),
        lr=0.1,
        component_types=("Trainer.DLTrainer",),
        privacy=privacy,
        compression=compression,
    )
    files = {WEIGHTS: tensors.encode(filled(0, shapes)), FROZEN: tensors.encode({}), TRAIN_CONFIG: b"{}"}
    write_bundle(path, manifest, files, Ed25519PrivateKey.generate())
    return Bundle(path)


def filled(value, shapes=SHAPES):
    return {name: np.full(shape, value, np.float32) for name, shape in shapes.items()}


@asynccontextmanager
async def serving(
    folder,
    *,
    shapes=SHAPES,
    terms=None,
    privacy=None,
    loss=None,
    compression=None,
    score=None,
    test_data=None,
    keep_versions=10,
    overwrite=False,
    watched=False,
    retries_failure=True,
    **federation,
):
    """The run is in `folder / "run"`."""
    if not (path := folder / "given.edge").exists():
        bare_bundle(path, shapes, privacy, compression)
    federation = Federation(**{"devices_per_round": 3} | federation)
    identity = JobIdentity(name="bare", is_named=True, seed=0, federation=federation, data=None, plugins={})
    identity = identity.replace(test_data=test_data)
    guarantee = terms or privacy
    settings = JobSettings(identity, PipelineFacts([], guarantee and Statement(guarantee, loss)), keep_versions, score)
    settings = replace(settings, retries_failure=retries_failure)
    if watched:
        scorecard = Scorecard(Bundle(path).manifest.label)
        settings = replace(settings, rules=Rules.of(federation, scorecard, has_test=bool(score), asks_devices=False))
    async with ServedJob.open(folder / "run", Bundle(path), settings, overwrite=overwrite) as job:
        yield job


def enrolment(credential=None, **changes):
    fields = {"engines": ("onnx",), "component_types": ("Trainer.DLTrainer", *PRIVACY_ABILITIES)} | changes
    return Enrolment(credential=credential or secrets.token_urlsafe(32), **fields)


async def enrol(job, count):
    return [(await job.enrol(job.token, enrolment())).device for _ in range(count)]


async def ticket_for(job, device):
    return (await job.check_in(device)).task.ticket


async def at_work(job, count):
    """New devices, each with its ticket."""
    return [(device, await ticket_for(job, device)) for device in await enrol(job, count)]


def body(ticket, value, shapes=SHAPES, **report):
    """`value` fills every tensor, unless it is the tensors."""
    update = value if isinstance(value, dict) else filled(value, shapes)
    return pack_upload(Report(**{"ticket": ticket, "outcome": "done"} | report), update)


async def send(job, worker, value, shapes=SHAPES, **report):
    device, ticket = worker
    job.admit(device, ticket)
    return await job.submit(device, ticket, body(ticket, value, shapes, **report))


async def play(job, devices, value, **report):
    return [await send(job, (device, await ticket_for(job, device)), value, **report) for device in devices]


def value_of(job, version):
    """The one number that fills that version's tensors."""
    weights = tensors.decode(job.weights_of(version).read_bytes())
    [value] = np.unique(np.concatenate([tensor.ravel() for tensor in weights.values()]))
    return value


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@contextmanager
def refused(code, match=None):
    with pytest.raises(Refused, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value.message


class Obstacle:
    """In the way of `owner.name`. The next calls can be held up, or made to fail before or after doing their work."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.error, self.is_after = 0, None, False
        self._open, self._reached, real = threading.Event(), threading.Event(), getattr(owner, name)
        self._open.set()

        def call(*args, **kwargs):
            self.calls += 1
            self._reached.set()
            assert self._open.wait(20)
            if self.error and not self.is_after:
                raise self.error
            result = real(*args, **kwargs)
            if self.error:
                raise self.error
            return result

        monkeypatch.setattr(owner, name, call)

    async def hold(self, request):
        """Start `request`, and give its task once it has come this far."""
        self.block()
        task = asyncio.ensure_future(request)
        await until(self._reached.is_set)
        return task

    def block(self):
        self._open.clear()
        self._reached.clear()

    def release(self):
        self._open.set()
