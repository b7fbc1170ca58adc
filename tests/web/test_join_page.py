"""Chromium trains through the join page, against the real service."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from device_runtime import Device
from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.privacy.accounting import epsilon_for
from device_runtime.protocol.messages import unpack_upload
from host.service.network import Network
from tests.support.browsers import Visitor, chromium
from tests.support.fleets import model_in
from tests.support.hosting import eventually
from tests.support.joining import CLASSES, NAME, examples, job_served, table, upload
from tests.support.relays import Hold, Relay

DIARY = upload(table(*examples(1)))
UNPROTECTED = b"1~0~0~1~~"
"""The ledger's cookie after an update with no privacy."""


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


def start(visitor, file=DIARY):
    visitor.choose(file)
    visitor.press("Start")


def awaits_start(visitor):
    visitor.sees("diary.csv: 21 examples")
    visitor.sees("Press Start to begin")


def updates_through(relay):
    return [unpack_upload(request.body) for request in relay.seen("upload")]


def test_the_page_is_isolated_and_trains_on_the_jobs_threads(browser, tmp_path):
    keys = {"device": DeviceSettings(threads=2)}
    with (
        job_served(tmp_path, keys=keys, rounds=1, devices_per_round=1) as peer,
        Visitor(browser, peer.link.text()) as visitor,
    ):
        start(visitor)
        eventually(lambda: visitor.page.wait_for_timeout(50) or (tmp_path / "run/model.safetensors").exists())
        is_isolated, cores = visitor.page.evaluate("[crossOriginIsolated, navigator.hardwareConcurrency]")
        assert is_isolated and len(visitor.page.workers) == min(cores, 2)


@pytest.fixture(scope="module")
def together(browser, tmp_path_factory):
    """Two browsers and a Python device train a job, each through a relay that records its traffic."""
    folder = tmp_path_factory.mktemp("together")
    (folder / "diary.csv").write_bytes(DIARY["buffer"])
    np.savez_compressed(arrays := io.BytesIO(), **dict(zip(("x", "activity"), examples(2, rows=30), strict=True)))
    with (
        job_served(folder, rounds=3, devices_per_round=3) as peer,
        Relay(peer.link.text()) as first,
        Relay(peer.link.text()) as second,
        Relay(peer.link.text()) as python,
        Visitor(browser, first.link) as one,
        Visitor(browser, second.link, color_scheme="dark") as other,
        ThreadPoolExecutor(1) as thread,
    ):
        one.choose(DIARY)
        one.sees("diary.csv: 21 examples")
        first_sight = one.page.inner_text("body")
        assert not first.seen("check-in")
        one.press("Start")
        start(other, upload(arrays.getvalue(), "diary.npz"))
        device = Device(python.link, folder / "diary.csv", folder / "state")
        running = thread.submit(device.run)
        try:
            for visitor in one, other:
                visitor.sees("The job has finished")
                expect(visitor.page.locator("#updates")).to_have_text("3")
            running.result(timeout=60)
        finally:
            device.abort()
        yield {
            "csv": first,
            "npz": second,
            "python": python,
            "visitor": one,
            "first_sight": first_sight,
            "folder": folder,
        }


def test_two_browsers_and_a_python_device_train_one_job(together):
    sent = [each for name in ("csv", "npz", "python") for each in updates_through(together[name])]
    assert [report.examples for report, _ in sent] == [21] * 3 + [30] * 3 + [21] * 3
    run = together["folder"] / "run"
    first, end = Bundle(run / "bundle.edge").starting_weights, model_in(run)
    for name, tensor in end.items():
        moved = sum(report.examples * update[name] for report, update in sent) / (21 + 30 + 21)
        np.testing.assert_allclose(tensor - first[name], moved, atol=1e-5)


def test_a_browsers_update_equals_the_python_devices(together):
    pairs = list(zip(updates_through(together["csv"]), updates_through(together["python"]), strict=True))
    assert len(pairs) == 3
    for (_, ours), (_, theirs) in pairs:
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert np.abs(theirs[name]).max() > 1e-3
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-4)


def test_no_example_leaves_the_page(together):
    relay, (x, _) = together["csv"], examples(1)
    pairs = x.reshape(-1, 2)
    traces = [b"diary", b"walk", *(pair.tobytes() for pair in pairs), *(pair.astype(float).tobytes() for pair in pairs)]
    traces += [str(value).encode() for value in x.ravel()]
    assert all(trace in b"diary" + DIARY["buffer"] + x.tobytes() + x.astype(float).tobytes() for trace in traces)
    for request in relay.requests:
        whole = f"{request.path} {request.headers}".encode() + request.body
        assert not [trace for trace in traces if trace in whole], request.path
        assert "?" not in request.path
        assert request.kind in ("enrol", "upload") or request.body in (b"", UNPROTECTED)
    assert {*json.loads(relay.seen("enrol")[0].body)} == {"credential", "engines", "component_types"}
    for (report, update), (its_report, its) in zip(*map(updates_through, (relay, together["python"])), strict=True):
        assert report.stats.keys() == its_report.stats.keys()
        assert {name: tensor.shape for name, tensor in update.items()} == {name: t.shape for name, t in its.items()}


def test_the_page_reaches_no_other_origin_and_cannot(together):
    visitor, origin = together["visitor"], together["csv"].link.split("/join/")[0]
    assert any("/reports/" in url for url in visitor.urls)  # So the worker's requests are among them.
    assert all(url.startswith(f"{origin}/") for url in visitor.urls)
    other = together["python"]
    attempt = "url => fetch(url, {mode: 'no-cors'}).then(() => 'sent', () => 'stopped')"
    for thread in visitor.page.workers[0], visitor.page:
        assert thread.evaluate(attempt, other.link) == "stopped"
    assert not other.seen("page")
    assert all("Content Security Policy" in line for line in visitor.errors)
    visitor.errors.clear()


def test_names_are_text_and_the_page_says_what_is_sent(together):
    visitor = together["visitor"]
    expect(visitor.page.get_by_role("heading", level=1)).to_have_text(NAME)
    wanted = f"pace, sway, tilt and lift as columns, or an npz, and the label in activity: {CLASSES[0]}, sit or"
    assert wanted in together["first_sight"]
    assert visitor.page.locator("img, b").count() == 0
    visitor.sees("How many examples you have", "#sent")
    visitor.sees("This job adds no noise")
    assert visitor.fits_the_screen


def test_a_long_name_leaves_the_terms_on_a_small_screen(together):
    visitor = together["visitor"]
    visitor.page.set_viewport_size({"width": 320, "height": 568})
    visitor.page.locator("#job").evaluate("title => { title.textContent = 'long'.repeat(50); scrollTo(0, 0); }")
    assert visitor.page.locator("#consent").bounding_box()["y"] < 568 / 3
    assert visitor.fits_the_screen


ENDLESS_STEP = """() => {
  const post = MessagePort.prototype.postMessage;
  MessagePort.prototype.postMessage = function (message, ...rest) {
    post.call(this, message, ...rest);
    if (JSON.stringify(message).includes('"training"')) for (;;);
  };
}"""


@pytest.mark.extended
def test_a_reload_mid_task_counts_once_and_is_charged_once(browser, tmp_path):
    config = {"dp": {"noise_multiplier": 4.0, "releases": 5}}
    with job_served(tmp_path, config=config, rounds=1, devices_per_round=2) as peer, Relay(peer.link.text()) as relay:
        relay.spoil("upload", unsent := Hold(relay, arrives=False), unanswered := Hold(relay, arrives=True))
        with Visitor(browser, relay.link) as visitor:
            visitor.sees("5 updates left")
            visitor.sees("with noise added", "#sent")
            assert "How many examples" not in visitor.page.inner_text("#sent")
            visitor.choose(DIARY)
            visitor.sees("21 examples")
            visitor.page.workers[0].evaluate(ENDLESS_STEP)
            visitor.press("Start")
            visitor.sees("Training on this phone")
            visitor.page.reload()
            for hold in unsent, unanswered:
                assert hold.reached.wait(60)
                visitor.page.reload()
            expect(visitor.page.locator("#updates")).to_have_text("1")
            visitor.sees(f"ε {epsilon_for(2 / 4.0, 1e-6):.3g} of", "#spent")
            visitor.sees("4 updates left")

            visitor.page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'other terms')")
            visitor.page.reload()
            awaits_start(visitor)
        first, *repeats = [request.body for request in relay.seen("upload")]
        assert repeats == [first, first]
        assert unpack_upload(first)[0].examples is None
        status = peer.admin().json
        assert (status["enrolled"], status["buffered"]) == (1, 1)
        assert [status["counters"][name] for name in ("assignments", "accepted", "duplicates")] == [1, 1, 1]


@pytest.mark.extended
def test_a_pause_stops_a_task_and_outlasts_a_reload(browser, tmp_path):
    """Over HTTPS with the host's own certificate, as a phone on the same network has it."""
    served = job_served(tmp_path, config={"epoch": 100_000}, network=Network(self_signed=True))
    with served as peer, Visitor(browser, peer.link.text(), ignore_https_errors=True) as visitor:
        start(visitor)
        visitor.sees("Training on this phone")
        eventually(lambda: float(visitor.page.get_attribute("#progress", "value") or 0) > 0)
        visitor.press("Pause")
        visitor.sees("Paused")
        check_ins = peer.admin().json["counters"]["check_ins"]
        visitor.page.reload()
        awaits_start(visitor)
        assert peer.admin().json["counters"]["check_ins"] == check_ins
        visitor.press("Start")
        visitor.sees("Training on this phone")
        assert [peer.admin().json["counters"][name] for name in ("assignments", "accepted", "noted")] == [1, 0, 0]

        tab = visitor.context.new_page()
        tab.goto(peer.link.text())
        expect(tab.get_by_role("alert")).to_contain_text("Another tab is already training")
        tab.close()

        visitor.page.goto(peer.admin("POST", "/rotate-link").json["link"])  # Start was pressed for the old link.
        awaits_start(visitor)

        visitor.press("Start")
        visitor.sees("Training on this phone")
        visitor.press("Remove")
        expect(visitor.page.get_by_role("button", name="Start")).to_be_visible()
        visitor.sees("Choose a file of examples")
        visitor.page.reload()
        visitor.sees("Choose a file of examples")
        visitor.press("Start")
        visitor.is_told("Choose a file of examples")


@pytest.mark.extended
def test_a_phone_retires_with_its_budget_spent_behind_a_proxy_with_a_path(browser, tmp_path):
    config = {"dp": {"epsilon": 3.0, "releases": 2}}
    with job_served(tmp_path, config=config, rounds=9, devices_per_round=1) as peer, Relay(peer.link.text()) as relay:
        relay.fault = lambda request: relay.forward(replace(request, path=request.path.removeprefix("/edge")))
        with Visitor(browser, relay.link.replace("/join/", "/edge/join/")) as visitor:
            start(visitor)
            visitor.sees("has spent its privacy budget")
            visitor.sees("ε 3 of 3")
            visitor.sees("0 updates left")
            expect(visitor.page.locator("#start")).to_be_hidden()
            expect(visitor.page.locator("#examples")).to_be_hidden()
            visitor.page.reload()
            visitor.sees("0 updates left")
            visitor.sees("has spent its privacy budget")
            expect(visitor.page.locator("#start")).to_be_hidden()
        assert all(request.path.startswith("/edge/") for request in relay.requests)
        assert [peer.admin().json[name] for name in ("updates", "retired")] == [2, 1]
