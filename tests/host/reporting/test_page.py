from html.parser import HTMLParser

import pytest

from device_runtime.bundle.manifest import Feature, Label, Manifest, Program, Weight
from host.coordinator.records import PrivacySpent, RoundRecord, RunSummary
from host.reporting import write_report
from host.reporting.pipeline import describe_pipeline

PROGRAM = Program(files={"onnx": "program"}, inputs=(), outputs=(), min_batch=1, max_batch=8)
MANIFEST = Manifest(
    name="A job",
    features={"x": Feature(shape=(3,))},
    label=Label(name="y", shape=(), dtype="int64", kind="index", class_count=2),
    weights=(
        Weight(name="w", shape=(2, 3), dtype="float32", kind="shared"),
        Weight(name="steps", shape=(), dtype="int64", kind="buffer"),
        Weight(name="base", shape=(100,), dtype="float32", kind="frozen"),
    ),
    train=PROGRAM,
    evaluate=PROGRAM,
    lr=0.1,
    component_types=(),
)
CONFIG = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer"}]}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.text, self.tags = source, "", []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def attribute(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]

    @property
    def charts(self):
        return [label.removesuffix(", by round") for label in self.attribute("aria-label")]


@pytest.fixture
def report(tmp_path):
    def write(history, manifest=MANIFEST, config=CONFIG, **changes):
        totals = {"rounds": len(history), "updates": 1234, "updates_per_second": 56.7, "bytes_up": 0, "bytes_down": 0}
        ending = {"metrics": history[-1].metrics if history else None, "privacy": None, "stopped": "finished"}
        summary = RunSummary(**totals | ending | changes)
        write_report(tmp_path / "report.html", manifest, describe_pipeline(config), history, summary)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def full_history(rounds):
    facts = {"updates": 9, "failed": 1, "stats": {"loss": 0.5, "seconds": 0.01}, "seconds": 0.1, "epsilon": 2.5}
    return [
        RoundRecord(version=version, metrics={"accuracy": version / rounds, "loss": 1 / version}, **facts)
        for version in range(1, rounds + 1)
    ]


def test_a_full_run_has_its_figures_and_every_curve(report):
    page = report(full_history(4), privacy=PrivacySpent(epsilon=2.5, delta=1e-6), stopped="privacy_budget")
    assert page.charts == ["Test accuracy", "Test loss", "Training loss", "Updates", "Time", "Privacy spent"]
    assert page.attribute("points")[0].split() == ["25.0,75.0", "50.0,50.0", "75.0,25.0", "100.0,0.0"]
    for figure in ("100.0%", "1,234", "4 more failed", "56.7", "ε = 2.5", "privacy budget", "32 B down and 24 B up"):
        assert figure in page.text


def test_a_private_run_does_not_claim_that_no_device_failed(report):
    history = [RoundRecord(version=1, updates=5)]
    assert "none failed" in report(history).text
    assert "none failed" not in report(history, privacy=PrivacySpent(epsilon=1, delta=1e-6)).text


def test_it_fetches_and_runs_nothing(report):
    page = report(full_history(3))
    assert page.attribute("src") == page.attribute("href") == []
    for reach in ("<script", "url(", "@import", "http:", "https:"):
        assert reach not in page.source


@pytest.mark.parametrize(
    ("history", "charts"),
    [
        pytest.param([], [], id="no rounds"),
        pytest.param([RoundRecord(version=1, updates=1)], ["Updates", "Time"], id="one round, with nothing kept"),
        pytest.param(
            [RoundRecord(version=1, updates=1, metrics={"loss": 3e38})],
            ["Test loss", "Updates", "Time"],
            id="regression",
        ),
        pytest.param([RoundRecord(version=1, updates=1, metrics={})], ["Updates", "Time"], id="diverged"),
    ],
)
def test_only_what_was_measured_is_shown(report, history, charts):
    page = report(history)
    assert page.charts == charts
    assert "accuracy" not in page.text
    assert len(page.attribute("cx")) >= len(charts)  # A line of one point is invisible without its dot.


def test_ten_thousand_rounds_make_a_small_page(report):
    page = report(full_history(10_000))
    assert len(page.source) < 150_000
    assert len(page.tags) < 500


def test_users_text_stays_text(report):
    text = '</title><img src="x">{{ 6 * 7 }}'
    manifest = MANIFEST.replace(name=text, classes=(text,), features={text: Feature(shape=(1,), columns=(text,))})
    config = {"components": [*CONFIG["components"], {"type": text, "name": "own"}], "out_filters": ["@own"]}
    page = report(full_history(1), manifest, config)
    assert "<img" not in page.source
    assert page.text.count(text) == 6
