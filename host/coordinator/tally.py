"""What became of the tasks of one round."""

from collections import Counter
from dataclasses import dataclass, field

from device_runtime.protocol.messages import Report


@dataclass
class Tally:
    updates: int = 0
    failed: int = 0
    declined: int = 0
    examples: int | None = None
    stats: dict[str, float] = field(default_factory=dict)
    """The mean of each statistic, over the updates that came with it."""
    first_error: str | None = None
    _senders: Counter[str] = field(default_factory=Counter)

    def count_update(self, report: Report) -> None:
        self.updates += 1
        if report.examples is not None:
            self.examples = (self.examples or 0) + report.examples
        for name, value in report.stats.items():
            self._senders[name] += 1
            mean, senders = self.stats.get(name, 0.0), self._senders[name]
            # A running mean, because a sum of finite values can overflow.
            self.stats[name] = mean + (value / senders - mean / senders)

    def count_failure(self, device: str, reason: str) -> None:
        self.failed += 1
        if self.first_error is None:
            self.first_error = f"device {device!r}: {reason}"
