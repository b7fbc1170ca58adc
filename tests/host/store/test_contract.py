"""The promises of `host/store/interface.py`. To hold another back end to them, add its class to BACKENDS."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from device_runtime.pipeline.state import DeviceState
from device_runtime.privacy.ledger import Ledger
from device_runtime.protocol.link import Session
from device_runtime.protocol.messages import Blob
from host.privacy.participation import ParticipationCount
from host.records import RoundRecord
from host.rounds.evaluation import EvaluationState, Scoring
from host.settings import Federation
from host.store.identity import JobIdentity
from host.store.interface import RECEIPTS_PER_DEVICE, Changes, Checkpoint, Progress
from host.store.names import DATABASE, LIVE, RunFolderError
from host.store.recovery import Losses
from host.store.sqlite import SqliteStore

SERVED = JobIdentity(name="job", is_named=True, seed=0, federation=Federation(), data=None, plugins={})
EMULATED = SERVED.replace(data="digest")
START = Progress(id="job", token="token", secret="0" * 64)
HOSTILE = "'); DROP TABLE job; -- \"é"


class Sqlite:
    """All that the contract needs to know of a back end."""

    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup

    def create(self, job, start=None):
        (self._folder / LIVE if job.is_served else self._folder).mkdir(parents=True)
        SqliteStore.erase(self._folder, private=False)
        self._job, store = (
            job,
            self._cleanup.enter_context(closing(SqliteStore.open(self._folder, served=job.is_served))),
        )
        store.create(job, start)
        return store

    def after_crash(self):
        """Return the store that a new process would open, if the writer were killed now."""
        self._folder = shutil.copytree(self._folder, self._folder.with_name(f"{self._folder.name}+"))
        store = self._cleanup.enter_context(closing(SqliteStore.open(self._folder, served=self._job.is_served)))
        with store.resuming():
            return store

    def snapshot(self):
        return SqliteStore.snapshot(self._folder)

    def remove_stored_data(self):
        (self._folder / ".edge-run.lock").touch()
        for path in self._folder.glob(f"{DATABASE}*"):
            path.unlink()


BACKENDS = [Sqlite]


@pytest.fixture(params=BACKENDS)
def backend(request, tmp_path):
    with ExitStack() as cleanup:
        yield request.param(tmp_path / "run", cleanup)


@pytest.fixture
def served(backend):
    (store := backend.create(SERVED)).start(START, blob(0))
    return store


@pytest.fixture
def emulated(backend):
    return backend.create(EMULATED, Checkpoint(0, weights(0)))


def blob(version):
    return Blob(sha256=f"{version:064}", size=version + 1)


def weights(version):
    return {"w": np.full(3, version, np.float32)}


def record(version, **facts):
    return RoundRecord(version=version, updates=1, **facts)


def commit(store, progress=START, added=None, dropped=(), **changes):
    store.commit(progress, Changes(**changes), added or {}, dropped)


def commit_round(store, version, states=None, retired=(), turns=None, lost=frozenset(), **checkpoint):
    checkpoint = Checkpoint(version, weights(version), **checkpoint)
    store.commit_round(checkpoint, record(version), states or {}, retired, turns or {}, lost)


@pytest.fixture(params=["served", "emulated"])
def either(request):
    """A store of either kind, with a function that commits the round of a version to it."""
    store = request.getfixturevalue(request.param)

    def save(version, retired=(), turns=None):
        if request.param == "emulated":
            commit_round(store, version, retired=retired, turns=turns)
        else:
            commit(store, added={version: blob(version)}, records=[record(version)], retired=retired, turns=turns or {})

    return store, save


def test_what_every_run_saves_outlives_its_process(backend, either):
    store, save = either
    save(1, [HOSTILE], {"a": ParticipationCount(1, 1), "b": ParticipationCount(1, 1)})
    save(2, ["b"], {"a": ParticipationCount(2, 2)})
    store.amend(scored := record(1, metrics={"loss": 0.1 + 0.2}))
    store.replace_job(job := store.job().replace(lr=0.5))
    store = backend.after_crash()
    assert (store.job(), store.history(), store.record_of(1)) == (job, [scored, record(2)], scored)
    assert (store.retired(), store.turns()) == ({HOSTILE, "b"}, {"a": (2, 2), "b": (1, 1)})


def test_a_commit_that_fails_at_its_end_saves_nothing_and_the_next_works(backend, either):
    store, save = either
    save(1, ["a"])
    with pytest.raises(RunFolderError):
        save(2, ["b", "a"])  # No device retires twice.
    assert (store.history(), store.retired()) == ([record(1)], {"a"})
    assert max(store.version_files() if store.job().is_served else store.kept_versions()) == 1
    save(2, ["b"])
    assert backend.after_crash().retired() == {"a", "b"}


def test_a_snapshot_stays_at_one_commit_while_the_run_goes_on(backend, either):
    _, save = either
    save(1)
    with backend.snapshot() as snapshot:
        save(2, ["a"])
        assert (snapshot.history(), snapshot.retired()) == ([record(1)], set())
    with backend.snapshot() as snapshot:
        assert len(snapshot.history()) == 2


def test_a_snapshot_of_a_run_that_ends_as_it_is_taken_has_the_last_commit(backend, emulated, monkeypatch):
    copy = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: emulated.close() or copy(*paths))
    commit_round(emulated, 1)
    with backend.snapshot() as snapshot:
        assert snapshot.history() == [record(1)]


def test_an_emulated_run_keeps_the_versions_in_use_and_the_one_before_the_newest(backend, emulated):
    for version in (1, 2, 3):
        commit_round(emulated, version, older={1: weights(1)} if version > 1 else {}, state=weights(9))
    commit_round(emulated, 4, older={1: weights(1)}, epsilon=1.5, exhausted=True, timeline="tasks")
    store = backend.after_crash()
    expected = Checkpoint(4, weights(4), 1.5, True, {1: weights(1), 3: weights(3)}, "tasks")
    np.testing.assert_equal(vars(store.checkpoint(Losses())), vars(expected))
    np.testing.assert_equal(store.checkpoint(Losses(frozenset({4}), fallback=3)).weights, weights(3))
    commit_round(store, 5, lost={4}, state=weights(9))
    assert (store.kept_versions(), store.has_intact_state()) == ([5], True)
    np.testing.assert_equal(store.checkpoint(Losses()).state, weights(9))
    assert store.checkpoint(Losses(state=True)).state == {}


def test_tensors_of_several_megabytes_come_back_whole(backend, emulated):
    large = weights(1) | {"table": np.arange(700_000, dtype=np.float32), "none": np.empty((0, 2), np.float32)}
    emulated.commit_round(Checkpoint(1, large, state=large), None, {"a": DeviceState(kept=large)}, (), {}, set())
    checkpoint = (store := backend.after_crash()).checkpoint(Losses())
    np.testing.assert_equal([checkpoint.weights, checkpoint.state, store.state_of("a").kept], [large] * 3)


def test_an_emulated_device_has_its_latest_ledger_and_only_its_latest_tensors(backend, emulated):
    spent = DeviceState(ledger=Ledger(releases=1, mu_squared=1 / 3))
    commit_round(emulated, 1, {"a": spent.replace(kept=weights(1)), HOSTILE: spent.replace(kept=weights(2))})
    commit_round(emulated, 2, {"a": (more := spent.replace(ledger=spent.ledger.replace(releases=2)))})
    store = backend.after_crash()
    assert (store.state_of("a"), store.state_of(HOSTILE).ledger, store.state_of("new")) == (more, spent.ledger, None)
    np.testing.assert_equal(store.state_of(HOSTILE).kept, weights(2))


def test_a_served_run_has_no_progress_until_it_starts_and_then_that_of_its_last_commit(backend):
    store = backend.create(SERVED)
    assert store.progress() is None
    store.start(START, blob(0))
    assert (store.progress(), store.version_files()) == (START, {0: blob(0)})
    commit(store, paused := START.replace(paused=True, state=blob(7)), {2: blob(2), 1: blob(1)}, [0])
    store = backend.after_crash()
    assert (store.progress(), list(store.version_files().items())) == (paused, [(1, blob(1)), (2, blob(2))])


def test_a_receipt_counts_once_and_is_remembered_among_its_devices_latest(backend, served):
    commit(served, enrolled={"a": 1.0, "b": 2.0}, receipts={"b": ("only", "noted")})
    for ticket in range(RECEIPTS_PER_DEVICE + 1):
        commit(served, receipts={"a": (str(ticket), "accepted")})
    store = backend.after_crash()
    assert store.devices().updates == {"a": RECEIPTS_PER_DEVICE + 1, "b": 0}
    asked = ("a", "0"), ("a", "1"), ("b", "1"), ("b", "only")
    assert [store.outcome_of(*each) for each in asked] == [None, "accepted", None, "noted"]


def test_devices_are_listed_in_pages_with_their_standing(backend, served):
    commit(served, enrolled=dict.fromkeys("edcba", 1.5), left=dict.fromkeys("abd", True), sessions={"a": Session(1)})
    commit(served, left={"a": False}, revoked=["b"], retired=["c", "d"], sessions={"a": Session(2, 2**52, 3)})
    store = backend.after_crash()
    assert store.devices()[1:] == ({"b"}, {"b", "d"}, {"a": Session(2, 2**52, 3)})
    page = [tuple(each.model_dump().values()) for each in store.list_devices("", 2)]
    assert page == [("a", 1.5, 0, "active"), ("b", 1.5, 0, "revoked")]
    assert [each.state for each in store.list_devices("b", 9)] == ["retired", "left", "active"]


def test_a_devices_scores_are_kept_only_while_their_evaluation_is_open(backend, served):
    def with_open(*versions):
        return START.replace(evaluations=EvaluationState(newest=2, opened=dict.fromkeys(versions, 0.0)))

    scored = Scoring("scored", 3, np.array([0.1, np.inf]))
    commit(served, with_open(1, 2), answers={1: {"a": scored}, 2: {"a": Scoring("asked"), "b": Scoring("empty")}})
    commit(served, with_open(2), answers={2: {"a": scored}})
    store = backend.after_crash()
    np.testing.assert_equal(store.answers(), {2: {"a": scored, "b": Scoring("empty")}})
    commit(store, with_open())
    assert store.answers() == {}


def test_a_query_from_another_thread_neither_waits_for_a_commit_nor_sees_it_early(served):
    def ask():
        return served.outcome_of("a", "ticket"), served.history(), len(served.list_devices("", 9))

    def retired_while_asking():
        assert thread.submit(ask).result(timeout=30) == (None, [], 0)
        yield "a"

    with ThreadPoolExecutor(1) as thread:
        changes = {"enrolled": {"a": 1.0}, "receipts": {"a": ("ticket", "accepted")}, "records": [record(1)]}
        commit(served, retired=retired_while_asking(), **changes)
        assert thread.submit(ask).result() == ("accepted", [record(1)], 1)
    assert served.retired() == {"a"}


def test_a_store_that_is_removed_under_its_writer_is_put_back(backend, served):
    commit(served, records=[record(1)])
    assert served.is_in_place()
    backend.remove_stored_data()
    assert not served.is_in_place()
    served.put_back()
    commit(served, records=[record(2)])
    assert served.is_in_place()
    assert served.history() == backend.after_crash().history() == [record(1), record(2)]
