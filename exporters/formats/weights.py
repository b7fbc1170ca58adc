"""The weights alone, under every `state_dict` name, for PyTorch or NumPy. Each is read back as a user would."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from device_runtime.tensors import Array, Tensors
from exporters.errors import CompileError

_OUR_MARK = b"edge-sdk export"


def as_pytorch(state: Tensors) -> bytes:
    """Names that share an array share a tensor, which is stored once."""
    import torch

    shared = {id(array): array for array in state.values()}
    tensors = {key: torch.tensor(array) for key, array in shared.items()}
    torch.save({name: tensors[id(array)] for name, array in state.items()}, file := io.BytesIO())
    file.seek(0)
    _compare({name: tensor.numpy() for name, tensor in torch.load(file, weights_only=True).items()}, state)
    return file.getvalue()


def as_numpy(state: Tensors) -> bytes:
    # Not by `numpy.savez`, which would take a tensor called `file` for its own argument.
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = _OUR_MARK
        for name, array in state.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    file.seek(0)
    with np.load(file, allow_pickle=False) as read:
        _compare(read, state)
    return file.getvalue()


def is_foreign_npz(path: Path) -> bool:
    """Whether `path` holds arrays that `as_numpy` did not write, which may well be the job's data."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment != _OUR_MARK
    except (zipfile.BadZipFile, OSError):
        return False


def _compare(read: Mapping[str, Array], state: Tensors) -> None:
    for name in sorted({*read, *state}):
        back, array = read.get(name), state.get(name)
        if back is None or array is None or back.dtype != array.dtype or not np.array_equal(back, array, True):
            raise CompileError(f"{name!r} does not read back as it was stored, so nothing was written; rename it")
