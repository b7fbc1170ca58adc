"""A served job's tables: sums by row that outlive a restart, rows that are refused, and patches between versions."""

import asyncio

import numpy as np
import pytest

from device_runtime import tensors
from device_runtime.protocol.patch import patched
from device_runtime.rows import Rows
from tests.support.live import at_work, bare_bundle, refused, send, serving

SHAPES = {"a": (2,), "table": (1000, 8), "z": ()}
DENSE = {"a": np.ones(2, np.float32), "z": np.ones((), np.float32)}


@pytest.fixture
def folder(tmp_path):
    bare_bundle(tmp_path / "given.edge", SHAPES, tables=["table"])
    return tmp_path


def update(*indices, value=1):
    return DENSE | Rows(np.array(indices, np.int64), np.full((len(indices), 8), value, np.float32)).named("table")


def test_a_sum_of_rows_and_of_whole_tables_outlives_a_restart_and_leaves_out_an_outlier(folder):
    whole = np.zeros(SHAPES["table"], np.float32)
    whole[[7, 999]] = 4

    async def play():
        async with serving(folder, devices_per_round=5) as job:
            *early, last = await at_work(job, 5)
            updates = update(0, 7), update(3, value=1e6), DENSE | {"table": whole}, update()
            for worker, each in zip(early, updates, strict=True):
                await send(job, worker, each, examples=1)
        assert max(path.stat().st_size for path in (folder / "run").rglob("sum.*")) < 1000
        async with serving(folder, devices_per_round=5) as job:
            await send(job, last, update(5, 7, value=2), examples=5)
            return tensors.decode(job.weights_of(1).read_bytes())

    weights, expected = asyncio.run(play()), np.zeros(1000)
    expected[[0, 5, 7, 999]] = 1 / 8, 10 / 8, 15 / 8, 4 / 8
    np.testing.assert_array_equal(weights["table"], expected.repeat(8).reshape(-1, 8))
    assert weights["z"] == 1


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (update(1000), "outside the table's 1,000 rows"),
        (update(-1), "outside the table"),
        (update(4, 4), "repeat"),
        (update(5, 4), "out of order"),
        (update(4, value=np.nan), "NaN"),
        (update(4) | {".rows.table": np.array([4], np.int32)}, "not a vector of int64"),
        (update(4) | {"table": np.ones((2, 8), np.float32)}, r"not float32 \[1, 8\]"),
        (update(4) | {".rows.a": np.array([0, 1])}, "does not train"),
    ],
)
def test_rows_that_do_not_fit_the_table_are_refused(folder, wrong, fault):
    async def play():
        async with serving(folder) as job:
            [worker] = await at_work(job, 1)
            with refused("bad_update", fault):
                await send(job, worker, wrong)

    asyncio.run(play())


def test_a_patch_leads_from_any_version_even_one_that_is_gone_and_holds_only_what_has_changed(folder):
    async def play():
        async with serving(folder, devices_per_round=1, rounds=9, keep_versions=1) as job:
            files = [(job.weights_of(0).blob.sha256, job.weights_of(0).read_bytes())]
            for version, row in enumerate((3, 500, 999, 500), 1):
                await send(job, (await at_work(job, 1))[0], update(row))
                files.append((job.weights_of(version).blob.sha256, job.weights_of(version).read_bytes()))
            *older, (newest, content) = files
            for (held, old), rows in zip(older, (3, 2, 2, 1), strict=True):
                patch = b"".join(job.patch(newest, held).chunks())
                assert b"".join(patched(old, patch)) == content
                assert 32 * rows < len(patch) == job.patch(newest, held).size <= 170 + 80 * rows
            with refused("unknown_blob", "fetch the whole file"):
                job.patch(newest, "0" * 64)

    asyncio.run(play())


def test_patches_lead_across_a_rollback_and_after_a_restart_from_the_bundle_and_from_kept_versions(folder):
    def newest_from(job, held, old):
        newest = job.weights_of(job.status().version)
        return b"".join(patched(old, b"".join(job.patch(newest.blob.sha256, held).chunks()))) == newest.read_bytes()

    async def play():
        async with serving(folder, devices_per_round=1, rounds=9, keep_versions=3) as job:
            files = [(job.weights_of(0).blob.sha256, job.weights_of(0).read_bytes())]
            for version, row in enumerate((3, 500), 1):
                await send(job, (await at_work(job, 1))[0], update(row))
                files.append((job.weights_of(version).blob.sha256, job.weights_of(version).read_bytes()))
            await job.controls.rollback(1)
            assert all(newest_from(job, *each) for each in files)
        async with serving(folder, devices_per_round=1, rounds=9, keep_versions=3) as job:
            await send(job, (await at_work(job, 1))[0], update(999))
            assert all(newest_from(job, *each) for each in files)

    asyncio.run(play())
