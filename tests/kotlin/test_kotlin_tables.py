import pytest
import safetensors.numpy

from tests.support.processes import Process
from tests.support.tables import assert_moved_only_rows, serve_to


@pytest.mark.slow
def test_a_kotlin_device_moves_only_a_tables_changed_rows(kotlin, tmp_path):
    def start(link, examples):
        safetensors.numpy.save_file(examples, tmp_path / "own.safetensors")
        return Process(tmp_path, *kotlin, "run", link, "--data", "own.safetensors", "--state", "kotlin")

    relay, *_ = serve_to(tmp_path, start)
    assert_moved_only_rows(relay)
