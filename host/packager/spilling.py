"""Keeping in temporary files what packaging a large model would otherwise hold in memory."""

import ctypes
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedRandom

import torch
from torch import Tensor

from device_runtime import tensors
from device_runtime.mapping import MappedFile
from device_runtime.tensors import Array, Tensors
from exporters.torch_internals import view_base

_MOST_BYTES_HELD = 8 << 20
_SMALLEST_ACTIVATION = 1 << 16


def set_aside(arrays: Tensors) -> Mapping[str, Array]:
    """Move large arrays to disk, if there is room for them."""
    with suppress(OSError):
        return _Spilled(arrays) if tensors.size_in_bytes(arrays) > _MOST_BYTES_HELD else arrays
    return arrays


def trim_heap() -> None:
    """Give the system the memory that has been freed. glibc would keep whatever lies between blocks in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Spilled(Mapping[str, Array]):
    """Arrays in a temporary file, of which only the one that was last asked for takes memory."""

    def __init__(self, arrays: Tensors) -> None:
        with tempfile.TemporaryFile() as file:
            file.writelines(tensors.encode_in_parts(arrays))
            file.flush()
            self._file = MappedFile(file)
        stored = tensors.decode(memoryview(self._file))
        self._arrays = {name: stored[name] for name in arrays}

    def __getitem__(self, name: str) -> Array:
        self._file.release()
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


@contextmanager
def activations_on_disk() -> Iterator[None]:
    """Have autograd keep in a file, bit for bit, the activations that it saves for a backward pass."""
    waiting: weakref.WeakSet[Callable[[], Tensor]] = weakref.WeakSet()
    end = 0

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        nonlocal end
        values, base = tensor.detach(), view_base(tensor)
        is_plain = tensor.layout is torch.strided and tensor.dtype is torch.float32 and tensor.is_contiguous()
        if not is_plain or (tensor if base is None else base).is_leaf or tensor.nbytes < _SMALLEST_ACTIVATION:
            return lambda: values
        start = file.seek(end if waiting else 0)  # Each step writes over the last one's.
        end = start + file.write(values.numpy().data)
        waiting.add(load := partial(_read, file, start, tensor.shape))
        return load

    with tempfile.TemporaryFile() as file, torch.autograd.graph.saved_tensors_hooks(save, lambda load: load()):
        yield


def _read(file: BufferedRandom, start: int, shape: torch.Size) -> Tensor:
    file.seek(start)
    file.readinto((values := torch.empty(shape, dtype=torch.float32)).numpy().data)
    return values
