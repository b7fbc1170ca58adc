"""A job whose embedding table travels by row ends where dense FedAvg in PyTorch does."""

import pytest

from tests.support.fleets import emulate, history_in, train_config
from tests.support.tables import BATCH, LR, SIZES, TABLE_BYTES, assert_is_dense_fedavg, write_job

pytestmark = pytest.mark.slow

READS_WHOLE_TENSORS = """
from device_runtime.interfaces import Filter

class Faults(Filter):
    def filter(self, data, ctx, abort_signal):
        assert {name: each.shape for name, each in data.data.items()} == {
            "0.weight": (4000, 8), "3.weight": (3, 16), "3.bias": (3,)
        }
        return data

COMPONENTS = {"Filter.faults": Faults}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


def assert_uploads_are_small(run):
    assert all(0 < record["bytes_up"] < 0.01 * len(SIZES) * TABLE_BYTES for record in history_in(run))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("emulator.workers=2", {}),
        ("federation.server_optimizer={type: sgd, momentum: 0.5}", {"server_momentum": 0.5}),
        ("federation.aggregator={max_norm: 0.1}", {"clip_norm": 0.1}),
        ("federation.aggregator={type: median}", {"reduce": lambda stacked: stacked.median(0).values}),
        ("compression.upload=float16", {"tolerance": 2e-4}),
    ],
)
def test_the_model_is_that_of_dense_fedavg(job, tmp_path, override, expected):
    emulate(job, tmp_path, override)
    assert_is_dense_fedavg(tmp_path, **expected)
    assert_uploads_are_small(tmp_path)


def test_an_apps_filter_sees_whole_tables_and_the_upload_is_still_by_row(tmp_path):
    (tmp_path / "own.py").write_text(READS_WHOLE_TENSORS)
    train = train_config(faults=True, lr=LR, batch_size=BATCH, shuffle=False)
    emulate(write_job(tmp_path, plugins=["own.py"], train=train), tmp_path / "run")
    assert_is_dense_fedavg(tmp_path / "run")
    assert_uploads_are_small(tmp_path / "run")


def test_sizing_counts_the_rows_that_were_sent_and_a_fleet_says_that_it_times_whole_tables(job, tmp_path, caplog):
    emulate(job, tmp_path, "emulator.use_sizing=true", "fleet={dropout: 0}", "federation.rounds=1")
    [record] = history_in(tmp_path)
    assert sum(worker["bits_up"] for worker in record["sizing"]) == 8 * record["bytes_up"] < TABLE_BYTES
    assert "take them as upper bounds" in caplog.text
