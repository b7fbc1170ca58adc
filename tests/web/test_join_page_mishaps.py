"""Whatever goes wrong gets a sentence on the join page, and `Visitor` sees that nothing reaches the console."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from device_runtime.bundle.archive import SELF_TEST
from tests.support.browsers import INSECURE_NAME, Visitor, chromium
from tests.support.joining import COLUMNS, examples, job_served, table, upload
from tests.support.relays import Relay, Reply

X, LABELS = examples(1)
DIARY = upload(table(X, LABELS))


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.mark.extended
def test_a_file_that_does_not_fit_is_explained_and_another_can_be_chosen(browser, tmp_path):
    refusals = [
        (upload(b"\x89PNG\r\n\x1a\n" + bytes(64), "cat.png"), "cat.png is a picture"),
        (upload(b"", "empty.csv"), "empty.csv"),
        (upload(b'[{"pace": 1, "sway": 2}]', "diary.json"), "diary.json is JSON"),
        (upload(b"PK\x03\x04" + bytes(64), f"{'long' * 40}.npz"), "longlong.npz"),
        (upload(table(X[:, :3], LABELS, (*COLUMNS[:3], "activity"))), "lift"),
        (upload(table(X, [*LABELS[:-1], "<i>swim</i>"])), "<i>swim</i>"),
    ]
    with job_served(tmp_path, rounds=1, devices_per_round=1) as peer, Visitor(browser, peer.link.text()) as visitor:
        visitor.page.set_viewport_size({"width": 390, "height": 720})
        visitor.sees("Choose a file")
        assert visitor.can_see("#file")
        visitor.choose(DIARY)
        visitor.sees("21 examples")
        for file, words in refusals:
            visitor.choose(file)
            visitor.is_told(words)
            visitor.press("Start")
            visitor.is_told(words)
            assert visitor.fits_the_screen
        assert visitor.page.locator("i, b").count() == 0
        visitor.choose(upload(table(X + np.array([0, 1.7e9, 0, 0]), LABELS)))
        visitor.sees('"sway" holds 1.7e+9', "#large")
        assert peer.admin().json["counters"]["check_ins"] == 0

        visitor.choose(upload(b"\xef\xbb\xbf" + DIARY["buffer"].replace(b",", b";").replace(b"\n", b"\r\n")))
        visitor.press("Start")
        visitor.sees("The job has finished")
        expect(visitor.page.get_by_role("alert")).to_be_hidden()

        visitor.page.set_input_files("#file", upload(DIARY["buffer"], "late.csv"))  # As a late drawing would come.
        expect(visitor.page.locator("#held")).to_contain_text("late.csv")
        visitor.sees("The job has finished")


@pytest.mark.extended
def test_a_link_that_cannot_be_used_is_explained(browser, tmp_path):
    with job_served(tmp_path) as peer, Visitor(browser, peer.link.text()[:-9]) as visitor:
        visitor.is_told("not a whole join link")
        current = peer.admin("POST", "/rotate-link").json["link"]
        visitor.page.goto(peer.link.text())
        visitor.is_told("This link is no longer valid")
        with visitor.context.expect_event("response", lambda answer: answer.url.endswith("/devices")):
            visitor.press("Try again")
        visitor.is_told("This link is no longer valid")

        visitor.page.goto(current)
        visitor.sees("What stays on this phone")
        [device] = peer.admin(path="/devices").json["devices"]
        peer.admin("POST", f"/devices/{device['id']}/revoke")
        visitor.choose(DIARY)
        visitor.press("Start")
        visitor.is_told("removed this phone from the job")

        visitor.page.goto(current.replace(peer.link.id, "another"))
        visitor.is_told("no job at this link")
        visitor.page.goto(current.replace("127.0.0.1", INSECURE_NAME))
        visitor.is_told("only over HTTPS")
        # Without HTTPS, the browser also logs that it cannot isolate the page.
        visitor.errors[:] = [each for each in visitor.errors if "Cross-Origin-Opener-Policy" not in each]


@pytest.mark.extended
def test_a_lost_connection_is_explained_and_outlasted(browser, tmp_path):
    with job_served(tmp_path, rounds=1, devices_per_round=1) as peer, Relay(peer.link.text()) as relay:

        def lose(part):
            relay.fault = lambda request: None if part in request.path else relay.forward(request)

        lose(".wasm")
        with Visitor(browser, relay.link) as visitor:
            visitor.is_told("The connection to the host was lost")
            lose("/devices")
            visitor.press("Try again")
            visitor.sees("The connection to the host is lost")
            lose("/reports/")
            visitor.choose(DIARY)
            visitor.sees("21 examples")
            visitor.press("Start")
            visitor.sees("The connection to the host is lost")
            relay.fault = relay.forward
            visitor.sees("The job has finished")
            expect(visitor.page.locator("#updates")).to_have_text("1")


@pytest.mark.extended
def test_a_failed_self_test_is_explained_and_nothing_is_trained(browser, tmp_path):
    def expect_another_loss(files):
        answers = json.loads(files[SELF_TEST])
        for trial in answers["cases"][0]:
            trial["expected"]["loss of step 1"]["sample"][0] += 0.1
        files[SELF_TEST] = json.dumps(answers).encode()

    with job_served(tmp_path, edit=expect_another_loss) as peer, Visitor(browser, peer.link.text()) as visitor:
        visitor.is_told("The model did not pass this phone's checks")
        visitor.press("Try again")
        visitor.is_told("the loss of step 1")
        expect(visitor.page.locator("input[type=file]")).to_be_hidden()
        assert peer.admin().json["counters"]["check_ins"] == 0


@pytest.mark.extended
def test_failing_tasks_a_paused_host_and_a_hung_host_each_say_so_until_they_end(browser, tmp_path):
    def steepen(request):
        reply = relay.forward(request)
        return replace(reply, body=reply.body.replace(b'"lr":0.1', b'"lr":1e38'))

    served = job_served(tmp_path, rounds=7, devices_per_round=2, min_updates=2)
    with served as peer, Relay(peer.link.text()) as relay, Visitor(browser, relay.link) as visitor:
        relay.spoil("check-in", steepen)
        visitor.press("Start")
        visitor.is_told("Choose a file")
        visitor.choose(DIARY)
        visitor.sees("Ready")
        assert not visitor.page.get_by_role("alert").count()
        visitor.press("Start")
        visitor.sees("Waiting to try again")
        visitor.is_told("a huge value")
        visitor.sees("Round 1 of 7")

        peer.admin("POST", "/pause")
        visitor.sees("The host has paused the job")
        visitor.is_told("a huge value")
        peer.admin("POST", "/resume")
        wakes = threading.Event()
        relay.spoil("check-in", lambda request: wakes.wait(60) and relay.forward(request))
        visitor.sees("The host is slow to answer")
        wakes.set()
        expect(visitor.page.locator("#updates")).to_have_text("1")
        expect(visitor.page.get_by_role("alert")).to_be_hidden()
        relay.spoil("check-in", lambda request: Reply(200, b'{"status": "finished", "stopped": "failed"}'))
        visitor.sees("The job has failed")


LATE_EVENTS = """() => {
  const post = MessagePort.prototype.postMessage;
  const late = [];
  MessagePort.prototype.postMessage = function (message, ...rest) {
    if (JSON.stringify(message).includes('"training"')) late.push(() => post.call(this, message, ...rest));
    post.call(this, message, ...rest);
  };
  self.repeatLastEvent = () => late.at(-1)();
}"""


@pytest.mark.extended
def test_a_double_tap_starts_once_and_an_event_that_comes_after_a_pause_is_not_shown(browser, tmp_path):
    with job_served(tmp_path, config={"epoch": 100_000}) as peer, Visitor(browser, peer.link.text()) as visitor:
        visitor.choose(DIARY)
        visitor.sees("21 examples")
        [worker] = visitor.page.workers
        worker.evaluate(LATE_EVENTS)
        visitor.tap_twice(visitor.page.locator("#start"))
        visitor.sees("Training on this phone")
        visitor.press("Pause")
        visitor.sees("Paused")
        worker.evaluate("repeatLastEvent()")
        visitor.page.wait_for_timeout(200)
        assert "Paused" in visitor.page.inner_text("#status")
