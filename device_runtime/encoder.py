"""`Encoder`, which turns raw records into the inputs of an exported or a promoted model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from device_runtime.columns import METADATA_KEY, Encoding, file_beside
from device_runtime.data.device_data import raw_records
from device_runtime.data.encoding import encode
from device_runtime.data.examples import columns_in
from device_runtime.errors import EdgeError, first_line
from device_runtime.files import open_file, read_text
from device_runtime.schema import explain
from device_runtime.tensors import Array

_MAX_MEBIBYTES = 16


class Encoder:
    """A job's `data.columns`, which makes a model's inputs of raw records to the very bits that it was trained on."""

    def __init__(self, encodings: Mapping[str, Encoding]) -> None:
        self._encodings = encodings

    @classmethod
    def load(cls, model: str | PathLike[str]) -> Self:
        """Read an exported or a promoted model's encoding. ONNX holds its own, and other files have it beside them."""
        path = Path(model)
        beside = path if path.suffix.lower() == ".json" else file_beside(path)
        if path.suffix.lower() == ".onnx":
            text = _metadata_of(path).get(METADATA_KEY)
        else:
            text = read_text(beside, _MAX_MEBIBYTES, EdgeError)
        if not text:
            raise EdgeError(f"{path} is of a job without data.columns, so it takes arrays; give it those")
        try:
            return cls(TypeAdapter(dict[str, Encoding]).validate_json(text))
        except ValidationError as error:
            raise EdgeError(
                f"the encoding of {path} cannot be read ({explain(error)}); export the model again"
            ) from None

    def encode(self, records: Any) -> dict[str, Array]:
        """Return each input by name, with a row for each record.

        `records` is one dict, a list of them, a dict of whole columns, or the path of a table. A missing value is None.
        """
        opened = raw_records(records, columns_in(self._encodings))
        return {name: encode(opened, name, encoding).values for name, encoding in self._encodings.items()}


def _metadata_of(model: Path) -> dict[str, str]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with open_file(model, EdgeError) as file:
        try:
            session = onnxruntime.InferenceSession(file.read(), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # The runtime's errors have no common base.
            raise EdgeError(f"{model} is not an ONNX model ({first_line(error)}); export it again") from None
    return session.get_modelmeta().custom_metadata_map
