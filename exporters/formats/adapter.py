"""Exporting a trained adapter as the folder that Hugging Face's PEFT loads.

The packager asks PEFT what it would save, and leaves the answer in the bundle's `adapter.json`. So an export needs
neither PEFT nor the model's code.
"""

import json
from collections.abc import Mapping
from typing import Any

from device_runtime import tensors
from device_runtime.bundle.archive import ADAPTER, MAX_MANIFEST_BYTES, Bundle
from device_runtime.errors import BundleError
from device_runtime.schema import Schema
from device_runtime.tensors import Tensors
from exporters.bundle_json import reading_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapter(Schema):
    config: dict[str, Any] = {}
    names: dict[str, str] = {}
    """For each tensor of PEFT's file, its name in the model's `state_dict`."""
    left_out: tuple[str, ...] = ()
    """The trained tensors that lie outside PEFT's part of the model."""
    obstacle: str | None = None
    """Why the adapter cannot be exported, if it cannot."""

    def files(self, state: Tensors, metadata: Mapping[str, str]) -> dict[str, bytes]:
        """Return the contents of the folder, by name."""
        saved = {key: state[name] for key, name in self.names.items()}
        return {
            WEIGHTS: tensors.encode(saved, {"format": "pt", **metadata}),
            CONFIG: json.dumps(self.config, indent=2).encode(),
        }


def load(bundle: Bundle) -> Adapter:
    """Read the adapter that a bundle describes, or raise an error that says why it has none to export."""
    if ADAPTER not in bundle.manifest.files:
        raise BundleError(
            f"{bundle.path} has no PEFT adapter, since its `build` did not return peft.get_peft_model(model, config), "
            "or an earlier release made it; export its weights with --format pytorch"
        )
    with reading_json(bundle, ADAPTER, MAX_MANIFEST_BYTES) as fields:
        adapter = Adapter.model_validate(fields)
        if unknown := set(adapter.names.values()) - {spec.name for spec in bundle.manifest.weights}:
            raise ValueError(f"it names the unknown tensor {min(unknown)!r:.80}")
    if adapter.obstacle:
        raise BundleError(
            f"the adapter in {bundle.path} cannot be exported, since {adapter.obstacle:.300}; export --format pytorch, "
            "load that into the model that `build` returns, and call its save_pretrained"
        )
    return adapter
