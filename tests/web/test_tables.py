import numpy as np
import pytest

from tests.support.processes import Process
from tests.support.tables import assert_moved_only_rows, serve_to


@pytest.mark.slow
def test_a_device_on_node_moves_only_a_tables_changed_rows(example, tmp_path):
    def start(link, examples):
        np.savez(tmp_path / "own.npz", **examples)
        return Process(tmp_path, *example, link, "own.npz", "node")

    relay, *_ = serve_to(tmp_path, start)
    assert_moved_only_rows(relay)
