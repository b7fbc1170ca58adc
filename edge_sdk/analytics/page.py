"""An analysis in words and as a page. Each bar has a whisker for the range that its noise leaves 95% likely."""

from collections.abc import Iterator
from typing import NamedTuple

from edge_sdk.analytics.statistics import Bin, ColumnStatistics, Estimate, NumberStatistics, Statistics, TextStatistics
from host import figures
from host.reporting.page import plain_page


class Bar(NamedTuple):
    """A row of a chart. Its lengths are percentages of the chart's width."""

    label: str
    text: str
    length: float
    low: float
    high: float
    is_value: bool


class Card(NamedTuple):
    title: str
    note: str
    facts: dict[str, str]
    bars: list[Bar]


def page_of(found: Statistics) -> bytes:
    cards = [_card(name, column, found.examples.value) for name, column in found.statistics.items()]
    records, likely = records_in(found)
    headlines = [
        ("Devices", f"{found.devices:,}", "emulated on one machine" if found.is_emulated else "answered the last pass"),
        ("Records", records, f"{likely}, at most {found.max_examples:,} a device"),
        ("Privacy spent", f"ε = {figures.number(found.privacy.epsilon)}", f"at δ = {found.privacy.delta:g}, a device"),
    ]
    return plain_page(
        "statistics.html", title=found.name, headlines=headlines, cards=cards, privacy=privacy_lines(found)
    )


def records_in(found: Statistics) -> tuple[str, str]:
    """Return the number of records, and the range that its noise leaves likely."""
    return f"{found.examples.value:,.0f}", f"{found.examples.low:,.0f} to {found.examples.high:,.0f}"


def privacy_lines(found: Statistics) -> list[str]:
    spent = found.privacy
    if spent.mode == "local":
        seen = "Each device added its own noise, so the host saw nothing without noise."
    elif spent.secure_aggregation:
        seen = "The host saw only each pass's secure sum, and was trusted to add the noise to that."
    else:
        seen = "The host saw each device's counts and spellings, and was trusted to add the noise to their sum."
    return [
        f"All the figures together cost a device ε = {figures.number(spent.epsilon)} at δ = {spent.delta:g}.",
        seen,
        *(["The devices were emulated, so this machine held all their data."] if found.is_emulated else []),
        f"No category is shown that fewer than {found.min_devices:,} devices hold, unless the job lists it.",
        *(["The noise was seeded, so anyone can recompute it, and it protects nobody."] if spent.seeded_noise else []),
    ]


def summary(column: ColumnStatistics, examples: float) -> str:
    """Return a column's statistics in one line."""
    if isinstance(column, NumberStatistics):
        low, high = map(amount, column.range)
        return f"mean {_uncertain(column.mean)}, deviation {amount(column.std.value)}, clamped to {low} and {high}"
    if isinstance(column, TextStatistics) and column.values:
        shown = [f"{each.value!r} {min(each.count.value / max(examples, 1), 1):.0%}" for each in column.values[:3]]
        return ", ".join(shown) + (f" and {len(column.values) - 3:,} more" if column.values[3:] else "")
    return "no value is common enough to show" if isinstance(column, TextStatistics) else "nothing stands out"


def amount(value: float) -> str:
    """Write a number of the data's own. An axis may need more digits than a score does."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _uncertain(figure: Estimate) -> str:
    value, low, high = map(amount, (figure.value, figure.low, figure.high))
    return f"{value} ({low} to {high})" if figure.low < figure.high else value


def _card(name: str, column: ColumnStatistics, examples: float) -> Card:
    if isinstance(column, NumberStatistics):
        facts = {"Mean": column.mean, "Deviation": column.std}
        facts |= {
            "Median" if at == "0.5" else f"{100 * float(at):g}th percentile": each
            for at, each in column.quantiles.items()
        }
        rows = [(_bin_label(each), each.count, True) for each in column.histogram]
        rows += [("outside", column.outside, False), ("missing", column.missing, False)]
        note = f"Numbers, clamped to {' and '.join(map(amount, column.range))}"
        return Card(name, note, {title: _uncertain(each) for title, each in facts.items()}, list(_bars(rows, examples)))
    if isinstance(column, TextStatistics):
        rows = [(each.value, each.count, True) for each in column.values]
        rows += [("all others", column.other, False), ("missing", column.missing, False)]
        note = f"Categories, of which {len(column.values):,} can be shown"
        return Card(name, note, {}, list(_bars(rows, examples)))
    return Card(name, "Nothing stands out of the noise", {}, [])


def _bin_label(each: Bin) -> str:
    return amount(each.low) if each.low == each.high else f"{amount(each.low)} to {amount(each.high)}"


def _bars(rows: list[tuple[str, Estimate, bool]], examples: float) -> Iterator[Bar]:
    widest = max(count.high for _, count, _ in rows) or 1
    for label, count, is_value in rows:
        length, low, high = (round(100 * each / widest, 2) for each in (count.value, count.low, count.high))
        share, margin = (
            each / max(examples, 1) for each in (count.value, max(count.high - count.value, count.value - count.low))
        )
        yield Bar(label, f"{min(share, 1):.1%} ± {100 * margin:.1f}", length, low, high, is_value)
