"""What became of the tasks that ended in one round."""

from dataclasses import dataclass, field

from device_runtime.protocol.messages import Report


@dataclass
class Tally:
    lr: float
    """The learning rate that goes out with the round's tasks."""
    updates: int = 0
    failed: int = 0
    declined: int = 0
    late: int = 0
    staleness: int = 0
    """Summed over the updates."""
    examples: int | None = None
    stats: dict[str, float] = field(default_factory=dict)
    """The mean of each statistic, over the updates that came with it."""
    senders: dict[str, int] = field(default_factory=dict)
    """How many updates came with each statistic."""
    first_error: str | None = None

    def count_update(self, report: Report, staleness: int) -> None:
        self.updates += 1
        self.staleness += staleness
        if report.examples is not None:
            self.examples = (self.examples or 0) + report.examples
        for name, value in report.stats.items():
            self.senders[name] = senders = self.senders.get(name, 0) + 1
            mean = self.stats.get(name, 0.0)
            # A running mean, because a sum of finite values can overflow.
            self.stats[name] = mean + (value / senders - mean / senders)

    def count_failure(self, device: str, reason: str) -> None:
        self.failed += 1
        if self.first_error is None:
            self.first_error = f"device {device!r}: {reason}"
