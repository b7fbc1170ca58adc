"""Numbers as people read them. The report and the terminal share these, so that they never disagree."""


def number(value: float) -> str:
    """Three significant digits, or all the digits of a whole part below a billion."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def size(in_bytes: float) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if in_bytes >= scale:
            return f"{number(in_bytes / scale)} {unit}"
    return f"{in_bytes:.0f} B"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1000)} ms" if 0 < seconds < 1 else f"{number(seconds)} s"


def scores(metrics: dict[str, float]) -> str:
    """Such as `accuracy 95.6%, loss 0.152`."""
    return ", ".join(
        f"{name} {percent(value) if name == 'accuracy' else number(value)}" for name, value in sorted(metrics.items())
    )


def ending(stopped: str, rounds: int) -> str:
    done = count(rounds, "round")
    return {
        "finished": f"Finished {done}",
        "privacy_budget": f"Stopped after {done}, since too few devices have any privacy budget left",
        "interrupted": f"Interrupted after {done}",
    }[stopped]
