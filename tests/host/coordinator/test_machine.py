from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from device_runtime.protocol.messages import Report, Task
from host.coordinator import Federation
from host.coordinator.machine import Coordinator, NoTask, Receipt


def coordinator(secret=b"job", **keys):
    return Coordinator(Federation(**{"devices_per_round": 2, "round_timeout": 10} | keys), lr=0.1, secret=secret)


def answer(task, outcome="done", **keys):
    return Report(ticket=task.ticket, outcome=outcome, **keys)


def test_a_full_round_closes_with_the_means_of_what_was_sent():
    host = coordinator(rounds=1)
    a, b = host.check_in("a", 0), host.check_in("b", 0)
    assert (a.version, a.lr) == (0, 0.1)
    assert host.check_in("c", 0) is NoTask.WAIT
    host.receive("a", answer(a, examples=3, stats={"loss": 1.0, "seconds": 5.0, "huge": 1.5e308}), 1)
    assert not host.is_ready(1)
    host.receive("b", answer(b, examples=4, stats={"loss": 2.0, "huge": 1.5e308}), 1)
    tally = host.close(1)
    assert (tally.updates, tally.examples, tally.stats) == (2, 7, {"loss": 1.5, "seconds": 5.0, "huge": 1.5e308})
    assert host.check_in("a", 1) is NoTask.FINISHED


def test_a_ticket_serves_only_its_job_device_and_version():
    host = coordinator(devices_per_round=1)
    task = host.check_in("a", 0)
    assert host.receive("b", answer(task), 0) is Receipt.UNKNOWN
    assert host.receive("a", answer(coordinator(b"another job").check_in("a", 0)), 0) is Receipt.UNKNOWN
    assert host.receive("a", answer(task), 0) is Receipt.ACCEPTED
    assert host.receive("a", answer(task), 0) is Receipt.DUPLICATE
    host.close(0)
    host.check_in("a", 0)
    assert host.receive("a", answer(task), 0) is Receipt.LATE
    assert host.receive("a", Report(ticket="1" + task.ticket[1:], outcome="done"), 0) is Receipt.UNKNOWN


def test_a_round_outlasts_its_deadline_until_it_has_the_minimum():
    host = coordinator(devices_per_round=3, min_updates=2)
    host.receive("a", answer(host.check_in("a", 100)), 101)
    lost = host.check_in("b", 102)
    assert not host.is_ready(115)
    with pytest.raises(RuntimeError):
        host.close(115)
    assert host.receive("b", answer(lost), 115) is Receipt.LATE
    host.receive("b", answer(host.check_in("b", 116)), 117)
    tally = host.close(117)
    assert (tally.updates, tally.failed, tally.first_error) == (2, 1, "device 'b': no answer within 10 s")


@dataclass
class Issued:
    device: str
    task: Task
    at: int
    outcome: str | None = None


class AnyOrderOfEvents(RuleBasedStateMachine):
    """The oracle is a plain log of every task issued, from which each rule is worked out afresh."""

    TIMEOUT = 10
    devices = st.sampled_from("abcde")
    outcomes = st.sampled_from(["done", "done", "done", "failed", "aborted", "declined"])

    @initialize(cohort=st.integers(1, 4), minimum=st.integers(1, 4))
    def begin(self, cohort, minimum):
        self.cohort, self.minimum = cohort, min(minimum, cohort)
        self.host = coordinator(rounds=4, devices_per_round=cohort, min_updates=self.minimum)
        self.now, self.version, self.log = 0, 0, []

    def this_round(self, *outcomes):
        issued = [entry for entry in self.log if entry.task.version == self.version]
        return [entry for entry in issued if not outcomes or entry.outcome in outcomes]

    def open(self):
        return [entry for entry in self.this_round(None) if self.now < entry.at + self.TIMEOUT]

    def is_ready(self):
        updates, issued = len(self.this_round("done")), self.this_round()
        return updates == self.cohort or (updates >= self.minimum and self.now >= issued[0].at + self.TIMEOUT)

    @rule(seconds=st.sampled_from([1, 4, 10]))
    def wait(self, seconds):
        self.now += seconds
        self.host.tick(self.now)

    @rule(device=devices)
    def check_in(self, device):
        reply = self.host.check_in(device, self.now)
        mine = [entry for entry in self.this_round() if entry.device == device]
        if self.version == 4:
            assert reply is NoTask.FINISHED
        elif any(entry.device == device and entry.outcome == "declined" for entry in self.log):
            assert reply is NoTask.RETIRED
        elif mine and mine[-1] in self.open():
            assert reply == mine[-1].task
        elif len(self.open()) + len(self.this_round("done")) == self.cohort or any(
            entry.outcome == "done" or self.now < entry.at + self.TIMEOUT for entry in mine
        ):
            assert reply is NoTask.WAIT
        else:
            assert reply.version == self.version
            assert reply.ticket not in [entry.task.ticket for entry in self.log]
            self.log.append(Issued(device, reply, self.now))

    @precondition(lambda self: self.log)
    @rule(age=st.sampled_from([1, 1, 1, 2, 2, 3, 5, 9]), outcome=outcomes)
    def report(self, age, outcome):
        entry = self.log[-age:][0]
        receipt = self.host.receive(entry.device, answer(entry.task, outcome), self.now)
        if entry in self.open():
            assert receipt is (Receipt.ACCEPTED if outcome == "done" else Receipt.NOTED)
            entry.outcome = outcome
        else:
            assert receipt is (Receipt.DUPLICATE if entry.outcome and entry in self.this_round() else Receipt.LATE)

    @precondition(lambda self: self.log)
    @rule(device=devices, invented=st.text(max_size=4))
    def report_with_a_wrong_ticket(self, device, invented):
        last = self.log[-1]
        ticket = invented if device == last.device else last.task.ticket
        assert self.host.receive(device, Report(ticket=ticket, outcome="done"), self.now) is Receipt.UNKNOWN

    @precondition(lambda self: self.is_ready())
    @rule()
    def close(self):
        tally, counted = self.host.close(self.now), self.this_round("done")
        assert self.minimum <= tally.updates == len({entry.device for entry in counted}) == len(counted) <= self.cohort
        assert tally.declined == len(self.this_round("declined"))
        assert tally.updates + tally.failed + tally.declined == len(self.this_round())
        self.version += 1

    @invariant()
    def agrees_with_the_log(self):
        assert self.host.version == self.version
        assert self.host.is_ready(self.now) == self.is_ready()
        assert self.host.tally.failed == len(self.this_round("failed", "aborted", None)) - len(self.open())


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=100, stateful_step_count=60)
