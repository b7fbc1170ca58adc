"""Real devices move only a table's changed rows, in both directions."""

from dataclasses import replace

import pytest

from tests.support.fleets import history_in
from tests.support.tables import SIZES, TABLE_BYTES, assert_moved_only_rows, serve_to

pytestmark = pytest.mark.slow


def test_devices_reach_dense_fedavg_by_patches_and_one_whose_patch_is_spoilt_fetches_the_whole(tmp_path):
    _, *sound = serve_to(tmp_path, spoil=lambda reply: replace(reply, body=reply.body[:-1] + b"!"))
    for relay in sound:
        assert_moved_only_rows(relay)
    history = history_in(tmp_path / "run")
    assert all(record["bytes_up"] < 0.01 * len(SIZES) * TABLE_BYTES for record in history)
    assert TABLE_BYTES < history[1]["bytes_down"] < 1.1 * TABLE_BYTES
