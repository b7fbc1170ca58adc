import hashlib
import mmap
import re
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import mapping, tensors
from device_runtime.bundle import archive
from device_runtime.bundle.archive import FROZEN, Bundle, write_bundle
from device_runtime.errors import BundleError

pytestmark = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="only Linux lists a map's pages")

MB = 1 << 20
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
LAYERS = {f"layer{number}": np.full(8 * MB, number, np.int8) for number in range(3)}


def resident(path):
    maps = re.findall(rf"{re.escape(str(path))}\n.*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.DOTALL)
    assert maps
    return sum(map(int, maps)) << 10


@pytest.fixture
def manifest():
    return Bundle(next(Path(__file__).parents[1].glob("golden/**/bundle.edge"))).manifest


@pytest.fixture
def bundle(tmp_path, manifest):
    write_bundle(tmp_path / "a.edge", manifest.replace(format_version=2), {FROZEN: LAYERS}, KEY)
    return Bundle(tmp_path / "a.edge")


def test_a_released_tensor_takes_no_memory_and_keeps_its_values(bundle):
    assert all(array.ctypes.data % 8 == 0 for array in bundle.frozen.values())
    for number, array in enumerate(bundle.frozen.values()):
        assert array.max() == number
        assert 8 * MB <= resident(bundle.path) <= 14 * MB
        mapping.release([array])
    bundle.release()
    assert resident(bundle.path) == 0
    assert [array.min() for array in bundle.frozen.values()] == [0, 1, 2]


def test_verifying_and_copying_a_bundle_leave_it_on_disk(bundle, tmp_path):
    with (tmp_path / "copy.edge").open("w+b") as copy:
        bundle.write_to(copy)
    assert b"".join(map(bytes, tensors.encode_in_parts(bundle.frozen))) == tensors.encode(LAYERS)
    assert resident(bundle.path) <= 4 * MB
    assert (tmp_path / "copy.edge").read_bytes() == bundle.path.read_bytes()


def test_only_our_own_maps_are_released():
    private = np.frombuffer(mmap.mmap(-1, 4 * MB, flags=mmap.MAP_PRIVATE), np.uint8)
    private[:], heap = 7, np.full(4 * MB, 7, np.uint8)
    mapping.release([private, heap, None, b"text"])
    assert private.min() == heap.min() == 7


@pytest.mark.parametrize(("content", "hashed"), [(b"other", b"weights"), (b"", b"")])
def test_a_wrong_or_empty_file_is_not_mapped(tmp_path, content, hashed):
    (tmp_path / "file").write_bytes(content)
    assert mapping.map_verified(tmp_path / "file", hashlib.sha256(hashed).hexdigest()) is None


@pytest.mark.parametrize("size", [10, 8 * MB])
def test_a_file_is_read_only_if_it_has_its_hash(tmp_path, size):
    (path := tmp_path / "file").write_bytes(content := b"\7" * size)
    assert mapping.read_verified(path, hashlib.sha256(content[1:]).hexdigest()) is None
    found = mapping.read_verified(path, hashlib.sha256(content).hexdigest())
    assert size < MB or resident(path) == 0
    assert bytes(found) == content


def test_a_bundle_that_no_device_would_open_is_not_written(tmp_path, manifest):
    huge = np.broadcast_to(np.int8(0), archive.MAX_UNPACKED_BYTES)
    with pytest.raises(BundleError, match=r"4\.0 GiB, past the limit of 4 GiB"):
        write_bundle(tmp_path / "a.edge", manifest, {FROZEN: {"huge": huge}}, KEY)
    assert not [*tmp_path.iterdir()]
