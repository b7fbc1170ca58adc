"""Whole bundles, whose self-tests hold PyTorch's answers, and copies of one with a single fault each.

The copies are zipped and signed here, with the standard library, and not by the packager's writer.
"""

import hashlib
import io
import json
import warnings
import zipfile
import zlib

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.vectors.handmade import MODELS, handmade
from tests.vectors.jobs import BUNDLES, JOBS, KEY, OPTIONAL_JOBS, packaged

SIGNER = hashlib.sha256(KEY.public_key().public_bytes_raw()).hexdigest()


def make():
    for name in JOBS | OPTIONAL_JOBS:
        packaged(name)
    for name in MODELS:
        handmade(name)
    whole = (BUNDLES / "linear.edge").read_bytes()
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    faulty = _damaged(whole, files) | _newer(files) | _disconnected(files)
    return {
        "valid": [
            *(_case(name) for name in (*JOBS, *MODELS)),
            _case("an answer wrong in all trials but one", zipped(_spoil(files, slice(-1)))),
        ],
        "optional": [_case(name) for name in OPTIONAL_JOBS],
        "invalid": [_case(name, content) for name, content in faulty.items()],
        "failing": [_case("an answer wrong in every trial", zipped(_spoil(files, slice(None))))],
        "migrated": [_migrated(name) for name in ("images", "tokens", "restless")],
    }


def _damaged(whole, files):
    weights = files["weights.safetensors"][:-1] + b"\0"
    rehashed = _signed(files | {"weights.safetensors": weights})
    return {
        "another signer": zipped(_signed(files, key=Ed25519PrivateKey.from_private_bytes(bytes(32)))),
        "altered weights": zipped(files | {"weights.safetensors": weights}),
        "altered weights and their hash": zipped(rehashed | {"manifest.sig": files["manifest.sig"]}),
        "an altered file that no device reads": zipped(files | {"predict.json": b"{}"}),
        "no signature": zipped(_without(files, "manifest.sig")),
        "a missing file": zipped(_without(files, "evaluate.onnx")),
        "an unlisted file": zipped(files | {"notes.txt": b""}),
        "a repeated file": zipped(files, again="weights.safetensors"),
        "a signed file in a folder": zipped(_signed(files | {"notes/a.txt": b""})),
        "1025 signed files": zipped(_signed(files | {str(number): b"" for number in range(1025 - len(files))})),
        "cut short": whole[: len(whole) // 2],
    }


def _newer(files):
    return {
        "a later format": zipped(_signed(files, format_version=1000)),
        "an unknown key": zipped(_signed(files, later=True)),
        "an unknown role": _with_input(files, "later"),
    }


def _disconnected(files):
    manifest = json.loads(files["manifest.json"])
    return {
        "an activation that no stage gives": _with_input(files, "activation"),
        "no stage": zipped(_signed(files, train=manifest["train"] | {"stages": []})),
        "accumulation with no stage for the optimizer": zipped(
            _signed(files, train=manifest["train"] | {"accumulation_steps": 2})
        ),
        "a gradient that changes a weight": zipped(
            _signed(files, split=dict.fromkeys(("gradient", "descend"), manifest["train"]))
        ),
        "a plan that lacks its trainer": zipped(_signed(files, plan=manifest["plan"] | {"components": []})),
    }


def _with_input(files, role):
    train = json.loads(files["manifest.json"])["train"]
    train["stages"][0]["inputs"].append({"role": role, "name": "extra", "shape": [], "dtype": "float32"})
    return zipped(_signed(files, train=train))


def _migrated(name):
    """A stored bundle of format 1. Its manifest is today's for that job, with the programs and the keys that it had."""
    with zipfile.ZipFile(BUNDLES / "format-1" / f"{name}.edge") as archive:
        old = json.loads(archive.read("manifest.json"))
    new = json.loads(bytes(packaged(name)[1].read("manifest.json")))
    manifest = {key: new[key] for key in new if key in (*old, "labels", "plan")}
    for program in ("train", "evaluate"):
        manifest[program]["stages"] = [{key: old[program][key] for key in ("files", "inputs", "outputs")}]
    return _case(f"format-1/{name}") | {"manifest": manifest | {key: old[key] for key in ("operators", "files")}}


def _spoil(files, trials):
    self_test = json.loads(files["self_test.json"])
    for trial in self_test["cases"][0][trials]:
        expected = trial["expected"]["update of weight"]
        expected["sample"] = [1.1 * value for value in expected["sample"]]
    return _signed(files | {"self_test.json": json.dumps(self_test).encode()})


def _case(name, content=None):
    file = f"{name.replace(' ', '-')}.edge"
    if content:
        (BUNDLES / file).write_bytes(content)
    return {"name": name, "file": f"bundles/{file}", "signer": SIGNER}


def _without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def _signed(files, key=KEY, **changes):
    listed = _without(files, "manifest.json", "manifest.sig")
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in listed.items()}
    seal = {"signer": key.public_key().public_bytes_raw().hex(), "files": hashes}
    manifest = json.dumps(json.loads(files["manifest.json"]) | seal | changes).encode()
    return {"manifest.json": manifest, "manifest.sig": key.sign(manifest), **listed}


def zipped(files, again=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings(action="ignore"):
        archive.comment = bytes(8)
        for name in filter(None, (*files, again)):
            method = zipfile.ZIP_STORED if name.endswith(".safetensors") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), files[name], method)
    content = buffer.getvalue()[:-8]
    return content + b"%08x" % zlib.crc32(content)
