"""The Gaussian mechanism on one update: clip it as a single vector, then add noise that cannot be predicted."""

import math
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from device_runtime.tensors import Array, Tensors

GRID = 2.0**-20
"""As a share of the clip norm. The low bits of a floating-point sum can betray its terms, so we add integers."""

_CHUNK = 1 << 14  # Small enough for the temporaries to stay in cache.


def privatize(update: Tensors, clip_norm: float, noise_multiplier: float, key: bytes) -> Tensors:
    """Clip and noise `update`. The 32-byte `key` must be secret, and never used again."""
    if not update:
        return {}
    vector = np.concatenate([np.ravel(tensor) for tensor in update.values()], dtype=np.float64)
    _clip(vector, clip_norm)
    step, normals = clip_norm * GRID, gaussian_stream(key)
    released = np.empty(vector.size, np.float32)
    for start in range(0, vector.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        signal = (vector[chunk] / step).astype(np.int64)  # Truncates towards zero, so the norm cannot grow.
        noise = np.rint(normals(signal.size) * (noise_multiplier / GRID)).astype(np.int64)
        released[chunk] = (signal + noise) * step

    tensors, start = {}, 0
    for name, tensor in update.items():
        tensors[name] = released[start : start + np.size(tensor)].reshape(np.shape(tensor))
        start += np.size(tensor)
    return tensors


def gaussian_stream(key: bytes) -> Callable[[int], Array]:
    """A source of standard normals: Box–Muller on 53-bit uniforms from AES-256-CTR, as NumPy's are not secure."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def normals(count: int) -> Array:
        words = np.frombuffer(cipher.update(bytes(16 * ((count + 1) // 2))), "<u8")
        first, second = ((words >> 11) * 2.0**-53).reshape(2, -1)
        radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * math.pi * second
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]

    return normals


def _clip(vector: Array, clip_norm: float) -> None:
    norm = math.sqrt(np.einsum("i,i", vector, vector))  # Not BLAS, whose rounding varies with its thread count.
    if not math.isfinite(norm):
        vector.fill(0)  # No scale can bound it, and refusing would tell the host about the data.
    elif norm > clip_norm:
        vector *= clip_norm / norm
