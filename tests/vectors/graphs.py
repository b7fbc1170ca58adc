"""An inference graph with PyTorch's predictions for trained weights, and copies of its files with a single fault each.

The copies are signed here, and not by the graph's writer.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from device_runtime.columns import CategoryRule, Encoding, NumberRule
from device_runtime.data.examples import StoredLabel
from device_runtime.specs import Feature
from edge_sdk.exporting import inference_graph_of
from host.packager import BundleSpec, package
from tests.vectors.bundles import SIGNER
from tests.vectors.jobs import KEY, config
from tests.vectors.notation import FOLDER

TITLE = b"edge-sdk inference graph\n"
EARLIER_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))


class Assorted(nn.Module):
    """Frozen and tied weights, buffers of every dtype, one that no prediction reads, draws, and a second output."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(2, 3).requires_grad_(False), nn.BatchNorm1d(3)
        self.table, self.head = nn.Embedding(2, 3), nn.Linear(3, 2)
        self.head.weight = self.table.weight
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("is_warm", torch.tensor(False))

    def scores(self, x, ids):
        return self.head(self.norm(self.stem(x)) + self.table(ids).sum(1)) * self.steps + self.is_warm

    def forward(self, x, ids):
        if self.training:
            self.steps += 1
            self.is_warm.copy_(self.steps > 1)
        return nn.functional.dropout(self.scores(x, ids), 0.5, training=True), -x


def make():
    torch.manual_seed(0)
    model, features = Assorted(), {"x": Feature(shape=(2,)), "ids": Feature(shape=(4,), dtype="int64")}
    stored = {"y": StoredLabel(classes=("no", "yes"))}
    spec = BundleSpec(model, config(batch_size=4), features, name="assorted", stored=stored)
    with tempfile.TemporaryDirectory() as folder:
        bundle = package(spec, Path(folder, "job.edge"), ("onnx",), KEY)
    whole, frozen = inference_graph_of(bundle, KEY, ()), bytes(bundle.read("frozen.safetensors"))

    x, ids, draws = torch.randn(5, 2), torch.randint(2, (5, 4)), torch.rand(5, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(x, ids)[0].square().mean().backward()
        optimizer.step()
    weights = {name: model.state_dict()[name].numpy() for name in bundle.starting_weights}
    files = {"weights": _hex(weights), "frozen": frozen.hex()}
    answers = {
        "classes": spec.classes,
        "inputs": {"x": x, "ids": ids, "random_0": draws},
        "expected": (model.eval().scores(x, ids) * (draws < 0.5) * 2).detach(),
    }

    earlier = _signed(whole, EARLIER_KEY)
    vouched = {"still_trusted": [hashlib.sha256(_parts(earlier)[0]).hexdigest()]}
    graph = _case("assorted", whole)
    return {
        "valid": [graph | files | answers, _case("an earlier key", earlier) | vouched | files | answers],
        "encoded": [_encoded()],
        "invalid": [_case(name, content) for name, content in _invalid(whole).items()],
        "refused": [
            *(graph | files | {"name": name} | changed for name, changed in _refused(weights, bundle.frozen).items()),
            *(_case(name, content) | files for name, content in _unfillable(whole).items()),
        ],
    }


def _encoded():
    rules = NumberRule(column="age", fill=30, mean=40, std=10), CategoryRule(column="town", values=("Oslo",))
    model, feature = nn.Linear(3, 2), Feature(shape=(3,), encoding=Encoding(dtype="float32", rules=rules))
    with tempfile.TemporaryDirectory() as folder:
        spec = BundleSpec(model, config(batch_size=4), {"x": feature}, name="encoded")
        bundle = package(spec, Path(folder, "job.edge"), ("onnx",), KEY)
    return _case("encoded", inference_graph_of(bundle, KEY, ())) | {
        "weights": _hex(bundle.starting_weights),
        "frozen": bytes(bundle.read("frozen.safetensors")).hex(),
        "records": [{"age": 60, "town": " OSLO"}, {"age": "?", "town": "Lima"}],
        "expected": model(torch.tensor([[2.0, 0, 1], [-1, 1, 0]])).detach(),
    }


def _invalid(whole):
    text, signature, template = _parts(whole)
    holes, line = json.loads(text[len(TITLE) :])["holes"], text[len(TITLE) :]
    return {
        "another signer": _signed(whole, EARLIER_KEY),
        "an altered header": text.replace(b'"yes"', b'"yep"') + signature + template,
        "an altered template": text + signature + template.replace(b"Sqrt", b"Tanh"),
        "a signature without the title": text + KEY.sign(line) + template,
        "another title": (other := b"edge-sdk inference GRAPH\n" + line) + KEY.sign(other) + template,
        "cut short in the header": whole[:100],
        "cut short in the signature": text + signature[:10],
        "cut short in the template": whole[:-1],
        "holes out of order": _signed(whole, holes=holes[::-1]),
        "a hole past the end": _signed(whole, holes=[*holes[:-1], holes[-1] | {"offset": len(template) + 1}]),
        "a model of 2 GiB": _signed(whole, size=2**31),
        "a later format": _signed(whole, format_version=1000),
        "an unknown key": _signed(whole, later=True),
    }


def _unfillable(whole):
    header = json.loads(_parts(whole)[0][len(TITLE) :])
    *holes, last = header["holes"]
    return {
        "a wrong size": _signed(whole, size=header["size"] + 1),
        "a hole for no tensor": _signed(whole, holes=[*holes, last | {"name": "other"}]),
    }


def _refused(weights, frozen):
    bias, table = weights["head.bias"], weights["table.weight"]
    changes = {
        "a missing tensor": {"head.bias": None},
        "a missing tensor that has no hole": {"norm.num_batches_tracked": None},
        "a frozen tensor among the weights": {"stem.bias": frozen["stem.bias"]},
        "a tied name": {"head.weight": table},
        "another shape of the same size": {"table.weight": table.reshape(3, 2)},
        "another type of the same size": {"steps": np.array(3.0)},
        "integers for floats": {"head.bias": bias.astype(np.int64)},
        "NaN": {"head.bias": np.float32([0, np.nan])},
        "infinity": {"norm.running_var": np.float32([1, 1, np.inf])},
        "a boolean of 2": {"is_warm": np.array(2, np.uint8).view(bool)},
    }
    return {name: {"weights": _hex(weights | change)} for name, change in changes.items()} | {
        "weights cut short": {"weights": _hex(weights)[:-2]},
        "other frozen values": {"frozen": _hex(frozen | {"stem.bias": frozen["stem.bias"] + 1})},
    }


def _hex(tensors):
    return safetensors.numpy.save({name: array for name, array in tensors.items() if array is not None}).hex()


def _parts(content):
    end = content.index(b"\n", len(TITLE)) + 1
    return content[:end], content[end : end + 64], content[end + 64 :]


def _signed(content, key=KEY, **changes):
    text, _, template = _parts(content)
    header = json.loads(text[len(TITLE) :]) | {"signer": key.public_key().public_bytes_raw().hex()} | changes
    text = TITLE + json.dumps(header).encode() + b"\n"
    return text + key.sign(text) + template


def _case(name, content):
    file = f"graphs/{name.replace(' ', '-')}.graph"
    (FOLDER / "graphs").mkdir(exist_ok=True)
    (FOLDER / file).write_bytes(content)
    return {"name": name, "file": file, "signer": SIGNER, "still_trusted": []}
