import numpy as np
import pytest

from device_runtime.bundle.manifest import Weight
from host.aggregation.mean import Mean
from host.store.errors import RunFolderError
from host.store.sums import SumFiles, SumStamp

SHAPES = {"large": (700, 401), "scalar": (), "empty": (0, 3)}


@pytest.fixture
def files(tmp_path):
    specs = [Weight(name=name, shape=shape, dtype="float32", kind="shared") for name, shape in SHAPES.items()]
    return SumFiles(tmp_path, [*specs, Weight(name="steps", shape=(), dtype="int64", kind="buffer")])


def drawn(seed):
    generator = np.random.default_rng(seed)
    return {name: np.asfortranarray(generator.random(shape)).reshape(shape) for name, shape in SHAPES.items()}


def test_a_sum_that_was_read_back_can_be_added_to(files):
    mean = Mean()
    partial = mean.add(mean.init(), drawn(0), 2)
    partial.totals = files.read(files.write(partial.totals, SumStamp()))
    result = mean.finish(mean.add(partial, drawn(1), 6))
    for name in SHAPES:
        np.testing.assert_allclose(result[name], 0.25 * drawn(0)[name] + 0.75 * drawn(1)[name])


def test_writing_never_touches_the_sum_that_was_committed(files):
    committed = files.write(drawn(0), SumStamp())
    for seed in (1, 2, 3):
        files.write(drawn(seed), committed)
        np.testing.assert_equal(files.read(committed), drawn(0))
    assert files.read(files.write({}, committed)) == {}


@pytest.mark.parametrize("damage", [lambda content: content[:-8], lambda content: bytes(4096) + content[4096:]])
def test_a_torn_file_is_never_read_as_a_sum(files, tmp_path, damage):
    stamp = files.write(drawn(0), SumStamp())
    (tmp_path / "sum.1").write_bytes(damage((tmp_path / "sum.1").read_bytes()))
    with pytest.raises(RunFolderError, match=r"damaged: .*sum\.1 does not match its checksum"):
        files.read(stamp)
