"""The adapter files of Hugging Face's PEFT, which hold a few of a model's tensors under names of their own."""

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from device_runtime.bundle.archive import ADAPTER
from device_runtime.errors import first_line
from device_runtime.files import read_text
from device_runtime.tensors import LOSS_PREFIX
from exporters.errors import CompileError
from exporters.formats.adapter import CONFIG, Adapter
from exporters.models.step import BoundModel

_MEANINGFUL = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
"""The settings that change what an adapter's tensors mean, though their names and shapes may be the same."""


def stored_tensors(layer: nn.Module, found: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """Return the tensors that an adapter file for `layer` must hold, or None if `found` is not such a file."""
    peft = sys.modules.get("peft")  # A model of PEFT's has loaded it.
    if not (peft and getattr(layer, "peft_config", None)):
        return None
    # By default, PEFT would ask the model hub whether the embeddings have been resized.
    stored = peft.get_peft_model_state_dict(layer, adapter_name=_active(layer), save_embedding_layers=False)
    return stored if (stored.keys() & found.keys()) - layer.state_dict().keys() else None


def load(layer: nn.Module, given: Mapping[str, Tensor], source: object) -> None:
    """Fill the adapter as PEFT would, unless the config that was saved beside the file contradicts the model's."""
    if isinstance(source, Path) and (path := source.with_name(CONFIG)).is_file():
        _check_config(layer, path)
    sys.modules["peft"].set_peft_model_state_dict(layer, dict(given), adapter_name=_active(layer))


def _check_config(layer: Any, path: Path) -> None:
    try:
        saved = dict(json.loads(read_text(path, 1, CompileError)))
    except (ValueError, TypeError, RecursionError) as error:
        raise CompileError(f"{path} is not a JSON object; save the adapter again with save_pretrained") from error
    own = layer.peft_config[_active(layer)].to_dict()
    for key in _MEANINGFUL:
        if key in saved and (saved[key] or None) != (own.get(key) or None):
            raise CompileError(
                f"{path}: the adapter was trained with {key}={saved[key]!r:.60}, and the model has {own.get(key)!r}; "
                "give the model's config the same"
            )


def describe(network: BoundModel, changing: Collection[str]) -> dict[str, bytes]:
    """Return the bundle's file for `export --format peft`, or none if the model has no adapter of PEFT's."""
    layers = {place: layer for place, layer in network.module.named_modules() if getattr(layer, "peft_config", None)}
    if not (layers and "peft" in sys.modules):
        return {}
    try:
        adapter = _as_saved(next(iter(layers.values())), network, changing)
    except Exception as error:  # Training never fails for the sake of an export.
        adapter = Adapter(obstacle=first_line(error))
    return {ADAPTER: adapter.model_dump_json(exclude_defaults=True).encode()}


def _as_saved(layer: Any, network: BoundModel, changing: Collection[str]) -> Adapter:
    """Name what `save_pretrained` would write, and any other tensor that trains, which PEFT loads by its own name."""
    peft, active, own = sys.modules["peft"], next(iter(layer.peft_config)), layer.state_dict(keep_vars=True)
    if len(layer.peft_config) > 1:
        raise ValueError("the model has several adapters")
    names = {id(tensor): name for name, tensor in network.tensors().items()}
    saved = peft.get_peft_model_state_dict(layer, dict(own), adapter_name=active, save_embedding_layers=False)
    if computed := [key for key, tensor in saved.items() if id(tensor) not in names]:
        raise ValueError(f"PEFT computes {computed[0]!r} as it saves")
    keys = {key: names[id(tensor)] for key, tensor in saved.items()}
    others = {name for name in changing if not name.startswith(LOSS_PREFIX)} - set(keys.values())
    keys |= {key: names[id(tensor)] for key, tensor in own.items() if names.get(id(tensor)) in others}
    prefix = "" if isinstance(layer, peft.PeftModel) else "base_model.model."
    return Adapter(
        config=_saved_config(layer.peft_config[active]),
        names={prefix + key: name for key, name in keys.items()},
        left_out=tuple(sorted(others - set(keys.values()))),
    )


def _saved_config(config: Any) -> dict[str, Any]:
    """Return the config as JSON. Devices get the bundle, so it names a base model on the hub, but none in a folder."""
    fields = json.loads(json.dumps(config.to_dict(), default=sorted))  # Its sets have no order of their own.
    base = fields.get("base_model_name_or_path")
    return fields | {"inference_mode": True, "base_model_name_or_path": None if Path(base or "").exists() else base}


def _active(layer: Any) -> str:
    return next(iter(layer.peft_config)) if len(layer.peft_config) == 1 else layer.active_adapter
