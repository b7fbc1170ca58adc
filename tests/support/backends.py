"""What the pool promises on every back end. Subclass `Contract`, with a fixture `backend` that has been entered."""

import threading
from functools import partial
from itertools import count

import numpy as np
import pytest

from device_runtime.errors import DataError, EdgeError
from edge_sdk.emulator.backends.base import Backend, Worker, WorkerDied
from edge_sdk.emulator.backends.pool import WorkerPool
from tests.support.errands import Errands, cannot_build, wait_until

DATA = np.arange(50_000.0)


class InProcess(Backend, Worker):
    """For tests whose whole run takes less time than starting a worker would."""

    def capacity(self):
        return 1

    def spawn(self, index, handler):
        self.handler = handler
        return self

    def run(self, shared, item):
        return self.handler(shared, item)


def pool_of(size, backend, **options):
    return WorkerPool(size, partial(Errands, DATA), backend, **options)


class Contract:
    @pytest.fixture
    def pool(self, backend):
        with pool_of(2, backend) as pool:
            pool.start()
            yield pool

    def test_results_come_in_order_and_stay_as_they_came(self, pool, tmp_path):
        later = str(tmp_path / "later")
        assert list(pool.map(None, [("wait_for", later), ("touch", later), ("recall",)])) == [later, later, None]
        assert list(pool.map(None, [])) == []

        items = [("scale", factor, length) for factor, length in enumerate([0, 9, 5_000, None, 5_000] * 4)]
        rounds = [list(pool.map(np.full(len(DATA), float(version)), items)) for version in range(3)]
        for version, results in enumerate(rounds):
            for (_, factor, length), result in zip(items, results, strict=True):
                result["total"] += 1  # As merging does.
                np.testing.assert_array_equal(result["total"], (DATA + version)[:length] * factor + 1)

    def test_a_worker_knows_its_index_and_may_keep_what_it_is_sent(self, pool):
        (first, one), (second, other) = pool.each(None, ("who",))
        assert (first, second) == (0, 1) and one != other
        pool.each(DATA * 2, ("keep",))
        for version in range(4):
            recalled = pool.each(DATA + version, ("recall",))
            np.testing.assert_array_equal(recalled, [DATA * 2] * 2)

    def test_few_items_are_in_flight(self, pool):
        drawn = count()
        results = pool.map(None, (("who",) for _ in drawn))
        for _ in range(30):
            next(results)
        results.close()
        assert 30 + pool.size <= next(drawn) <= 30 + 4 * pool.size

    def test_errors_and_warnings_reach_the_parent(self, backend, caplog):
        with pool_of(2, backend) as pool:
            pool.start()
            assert caplog.messages.count("100% built") == 1
            before = pool.each(None, ("who",))
            with pytest.raises(DataError, match=r"^row 3 is empty$"):
                list(pool.map(None, [("refuse",)]))
            with pytest.raises(EdgeError, match="a worker raised ZeroDivisionError"):
                list(pool.map(None, [("divide",)]))
            assert "return 1 / 0" in caplog.text
            assert pool.each(None, ("who",)) == before
        with WorkerPool(1, cannot_build, backend) as pool, pytest.raises(DataError, match="worker 0 has no data"):
            pool.start()

    def test_a_dead_worker_is_replaced_and_its_item_run_again(self, pool, tmp_path, caplog):
        before = pool.each(None, ("who",))
        items = [("scale", 2)] * 3 + [("die_unless", str(tmp_path / "died"))] + [("scale", 2)] * 9
        totals = [result["total"] for result in pool.map(DATA, items)]
        np.testing.assert_array_equal(totals, [DATA * 4] * 13)
        after = pool.each(None, ("who",))
        assert [index for index, _ in after] == [0, 1] and len(set(before) & set(after)) == 1
        assert caplog.text.count("Another takes its place") == 1

    def test_work_that_kills_every_worker_is_given_up(self, backend, tmp_path):
        with pool_of(1, backend, attempts=2) as pool, pytest.raises(WorkerDied, match=r"2 in a row.*run again"):
            pool.start()
            list(pool.map(None, [("die", str(tmp_path / "deaths"))]))
        assert (tmp_path / "deaths").read_text() == "xx"

    def test_kill_interrupts_busy_workers_and_replaces_none(self, pool, tmp_path, caplog):
        busy = tmp_path / "busy"
        killer = threading.Thread(target=lambda: (wait_until(busy.exists), pool.kill()))
        killer.start()
        with pytest.raises(WorkerDied):
            list(pool.map(None, [("wait_for", str(tmp_path / "never"), str(busy))] * 5))
        killer.join()
        with pytest.raises(WorkerDied):
            pool.each(None, ("who",))
        assert "takes its place" not in caplog.text
