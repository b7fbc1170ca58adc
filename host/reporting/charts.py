"""Which charts a run gets, and the lines in each. clients/web/page/report lays them out and draws them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from device_runtime.schema import Schema
from host import figures
from host.records import RoundRecord
from host.reporting.run import ReportedRun
from host.reporting.summary import unit_for

Point = tuple[float, float | None]
"""A round or a time, and the value there if it has one."""

Unit = Literal["number", "count", "percent", "size", "duration"]

Style = Literal["solid", "dashed", "edge"]
"""How a line is drawn. The space between two `edge` lines is shaded."""

_SPELLINGS = {"percent": figures.percent, "size": figures.size, "duration": figures.duration}


class Curve(NamedTuple):
    name: str
    points: Iterable[Point]
    colour: int = 1
    style: Style = "solid"


class Line(Schema):
    """A curve as the page gets it, without its gaps and with its `last` value in words."""

    name: str
    last: str
    colour: int
    style: Style
    x: list[int | float] | None
    """Where the values lie, or None for rounds 1, 2, 3 and so on."""
    y: list[int | float]


class Mark(Schema):
    x: int
    kind: Literal["best", "rollback"]


class Chart(Schema):
    title: str
    note: str
    unit: Unit
    across: str = "round"
    lines: list[Line]
    marks: list[Mark] = []


def charts_of(run: ReportedRun) -> dict[str, list[Chart]]:
    """Return the charts under each heading. A chart's first line is the one that stands for the run in a comparison."""
    sections = {
        "Quality": (*_test_scores(run), *_device_scores(run), *_training(run)),
        "Devices": _tasks(run),
        "Cost": (*_costs(run), *_simulated(run)),
    }
    return {heading: list(filter(None, charts)) for heading, charts in sections.items()}


def chart_of_scores(metric: str, note: str, curves: Sequence[Curve]) -> Chart | None:
    """Return a chart of one metric, with a curve for each of several runs."""
    return _chart(metric[:1].upper() + metric[1:], note, _unit_of(metric), *curves)


def _by_round(run: ReportedRun, read: Callable[[RoundRecord], float | None]) -> list[Point]:
    return [(record.version, read(record)) for record in run.history]


def _test_scores(run: ReportedRun) -> Iterator[Chart | None]:
    scored = [(record.version, record.metrics) for record in run.history if record.metrics]
    baseline = run.summary.baseline.metrics if run.summary.baseline else {}
    for name in figures.in_order(name for _, metrics in scored for name in metrics):
        yield _chart(
            f"Test {name}",
            "On examples that no device trains on",
            _unit_of(name),
            Curve("test data", [(version, metrics.get(name)) for version, metrics in scored]),
            Curve("baseline", [(end, baseline.get(name)) for end in (0, run.summary.rounds)], 2, "dashed"),
            marks=_marks(run, "test", name),
        )


def _device_scores(run: ReportedRun) -> Iterator[Chart | None]:
    evaluations = [record.device_metrics for record in run.history if record.device_metrics]
    for name in figures.in_order(name for each in evaluations for name in each.pooled):
        spreads = [(each.version, each.spread[name]) for each in evaluations if name in each.spread]
        bounds = [(each.version, each.intervals[name]) for each in evaluations if name in each.intervals]
        yield _chart(
            f"Devices' {name}",
            "On examples that they hold back" + (", before they train, with a 95% interval" if bounds else ""),
            _unit_of(name),
            Curve("pooled", [(each.version, each.pooled.get(name)) for each in evaluations]),
            Curve("median", [(version, spread.p50) for version, spread in spreads], 3, "dashed"),
            Curve("10th percentile", [(version, spread.p10) for version, spread in spreads], 3, "edge"),
            Curve("90th percentile", [(version, spread.p90) for version, spread in spreads], 3, "edge"),
            Curve("at least", [(version, low) for version, (low, _) in bounds], 1, "edge"),
            Curve("at most", [(version, high) for version, (_, high) in bounds], 1, "edge"),
            marks=_marks(run, "devices", name),
        )


def _marks(run: ReportedRun, source: str, metric: str) -> list[Mark]:
    marks = [Mark(x=record.version, kind="rollback") for record in run.history if record.collapse]
    if (best := run.summary.best) and (best.source, best.metric) == (source, metric):
        marks.insert(0, Mark(x=best.version, kind="best"))
    return marks


def _training(run: ReportedRun) -> Iterator[Chart | None]:
    loss = Curve("devices", _by_round(run, lambda record: record.stats.get("loss")))
    yield _chart("Training loss", "The mean of what devices reported", "number", loss)
    if len({record.lr for record in run.history} - {None}) > 1:
        rates = Curve("devices", _by_round(run, lambda record: record.lr))
        yield _chart("Learning rate", "As sent with each round's tasks", "number", rates)


def _tasks(run: ReportedRun) -> Iterator[Chart | None]:
    # These are running totals, since small counts that jump about fill a long run's chart with ink.
    used = Curve("used", _so_far(run, lambda record: record.updates))
    failed = Curve("failed", _unless_zero(_so_far(run, lambda record: record.failed)), 2)
    declined = Curve("declined", _unless_zero(_so_far(run, lambda record: record.declined)), 3)
    yield _chart("Updates", "In all the rounds so far", "count", used, failed, declined)
    late = Curve("tasks", _unless_zero(_so_far(run, lambda record: record.late)))
    yield _chart("Late work", "Tasks so far that a new version left too old to count", "count", late)
    staleness = Curve("updates", _unless_zero(_by_round(run, lambda record: record.staleness)))
    yield _chart("Staleness", "Versions behind, on average", "number", staleness)


def _costs(run: ReportedRun) -> Iterator[Chart | None]:
    epsilon = Curve("ε", _by_round(run, lambda record: record.epsilon))
    caveat = ". Its seeded noise protects nobody" if run.is_seeded else ""
    yield _chart("Privacy spent", f"The most that any one device has spent{caveat}", "number", epsilon)
    whole = Curve("round", _by_round(run, lambda record: record.seconds))
    each = Curve("per device", _by_round(run, lambda record: record.stats.get("seconds")), 2)
    yield _chart("Round time", "Wall time, without evaluation", "duration", whole, each)
    yield _chart(
        "Traffic",
        "Tensors sent so far",
        "size",
        Curve("both ways", _so_far(run, lambda record: record.bytes_down + record.bytes_up)),
        Curve("uploaded", _so_far(run, lambda record: record.bytes_up), 2),
    )


def _simulated(run: ReportedRun) -> Iterator[Chart | None]:
    if not (rounds := [(record, record.fleet) for record in run.history if record.fleet]):
        return
    across, seconds = unit_for(rounds[-1][1].clock)
    # Several versions may come at one moment, and the last of them stands.
    scores = {fleet.clock / seconds: record.metrics.get("accuracy") for record, fleet in rounds if record.metrics}
    accuracy = Curve("test data", scores.items())
    yield _chart("Accuracy in simulated time", "As the fleet would have seen it", "percent", accuracy, across=across)
    yield _chart(
        "Devices' work",
        "Simulated time on the tasks that ended in each round",
        "duration",
        Curve("all", [(record.version, fleet.device_seconds) for record, fleet in rounds]),
        Curve("wasted", [(record.version, fleet.wasted_seconds) for record, fleet in rounds], 2),
    )


def _unless_zero(points: list[Point]) -> list[Point]:
    return points if any(value for _, value in points) else []


def _so_far(run: ReportedRun, read: Callable[[RoundRecord], int]) -> list[Point]:
    return list(zip((record.version for record in run.history), accumulate(map(read, run.history)), strict=True))


def _chart(
    title: str, note: str, unit: Unit, *curves: Curve, across: str = "round", marks: Sequence[Mark] = ()
) -> Chart | None:
    """Return the chart of these curves, or None if there is nothing to draw."""
    lines = [line for curve in curves if (line := _line(curve, unit))]
    if not any(line.style == "solid" for line in lines):
        return None
    return Chart(title=title, note=note, unit=unit, across=across, lines=lines, marks=list(marks))


def _unit_of(metric: str) -> Unit:
    return "percent" if figures.is_share(metric) else "number"


def _line(curve: Curve, unit: Unit) -> Line | None:
    if not (points := [(x, y) for x, y in curve.points if y is not None]):
        return None
    xs = [x for x, _ in points]
    return Line(
        name=curve.name,
        last=_SPELLINGS.get(unit, figures.number)(points[-1][1]),
        colour=curve.colour,
        style=curve.style,
        x=None if xs == list(range(1, len(xs) + 1)) else xs,
        y=[y if isinstance(y, int) else _rounded(y) for _, y in points],
    )


def _rounded(value: float) -> float:
    """Round to five digits. More would double the page's size, and nobody would see them."""
    return float(f"{value:.5g}") if abs(value) < 1e308 else value
