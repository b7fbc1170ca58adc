"""A job's privacy guarantee: the numbers that are signed into its bundle, and what every mode must do with them.

Each privacy mode is one subclass of `Guarantee`, which keeps four things together:

- its device half, which is what a device does to an update before it leaves;
- its host half, which is what the host does to a round's sum;
- its cost, as an ε for the job and as a charge to a device's ledger;
- its statement, which says in words whom it protects and from whom.

A subclass adds no fields, so every mode has the same JSON. `modes.MODES` leads from a mode's name to its class, and
other code asks the guarantee instead of comparing names.
"""

import math
from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from device_runtime.config.arguments import number, whole_number
from device_runtime.interfaces import Filter
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.mechanism import PrivateLoss, clip
from device_runtime.privacy.secagg.messages import SecureTerms
from device_runtime.schema import Schema
from device_runtime.tensors import Tensors

Mode = Literal["none", "local", "central", "ftrl", "dp_sgd"]

DEFAULT_EPSILON = 8.0
DEFAULT_RELEASES = 10
MAX_RELEASES = 1_000_000
LEAST_DELTA, MOST_DELTA = 1e-30, 0.5
SMALLEST, LARGEST = 1e-12, 1e9
"""The range of a clip norm, a noise multiplier or an ε. Within it, noise fits both the integer grid and a float32."""

SLACK = 1e-9
"""The share by which spending may exceed a budget: above the rounding in MAX_RELEASES charges, and far below one."""

BUDGET_KEYS = ("noise_multiplier", "epsilon", "delta", "max_participations")
"""The keys of a job's `privacy` section that every mode with noise takes."""


class Words(NamedTuple):
    """A mode's statement, as the phrases that commands, reports and devices build their sentences from."""

    name: str
    protects: str
    neighbours: str
    """The pairs of inputs that the guarantee makes hard to tell apart."""
    trusted: str
    disclosure: str
    """What a device tells its owner. `{budget}` stands for the job's ε, and `{seen}` for what the host sees."""
    objection: str
    """Why a device's policy declines the mode. It follows "the job, which"."""
    uncovered: tuple[str, ...] = ()
    """What this mode leaves unprotected, beyond what every mode does."""
    host_noise: str = ""
    """How the host adds noise. It follows "Add noise"."""
    remedy: str = ""
    """A way to get more signal for the same ε that only this mode has."""


class Guarantee(Schema):
    """The settled privacy terms of a job, which its host and its devices share."""

    mode: Mode
    clip_norm: PositiveFloat
    """The bound on the L2 norm of what one `unit` contributes."""
    noise_multiplier: NonNegativeFloat = 0.0
    """The noise's standard deviation, in clip norms."""
    delta: PositiveFloat = 1e-6
    epsilon: PositiveFloat | None = None
    """The budget, if the job names one."""
    max_participations: PositiveInt | None = None
    """The most updates from one device."""
    min_separation: PositiveInt = 1
    """The least difference between the versions that two updates of one device go into."""
    sample_rate: PositiveFloat | None = None
    """Under DP-SGD, each example's chance of being in a step's batch."""
    steps: PositiveInt | None = None
    """Under DP-SGD, the number of steps in each task."""
    secure_aggregation: SecureTerms | None = None

    words: ClassVar[Words]
    unit: ClassVar[Literal["device", "example"]] = "device"
    """What one ε protects."""
    is_noised: ClassVar[bool] = True
    noises_steps: ClassVar[bool] = False
    """Whether a device noises each training step, for which its bundle must give each example's gradient."""
    noises_updates: ClassVar[bool] = False
    """Whether a device noises its finished update."""
    trusts_host: ClassVar[bool] = False
    """Whether the host is trusted to noise each round's sum, and to limit each device's participation."""
    is_correlated: ClassVar[bool] = False
    """Whether noise carries over between rounds, so that a round also costs the devices that are not in it."""

    job_keys: ClassVar[tuple[str, ...]] = BUDGET_KEYS
    """The keys that a job's `privacy` section may have in this mode, besides `mode` and `clip_norm`."""
    required_keys: ClassVar[tuple[str, ...]] = ()
    """The `job_keys` that have no default."""
    least_noise: ClassVar[float] = SMALLEST
    """The smallest noise multiplier that the accounting can handle."""
    max_rounds: ClassVar[float] = math.inf

    @property
    def device_adds_noise(self) -> bool:
        return self.noises_steps or self.noises_updates

    # The device half. A mode in which the device adds noise has further methods for that.

    def check_ranges(self) -> None:
        """Raise a ConfigError if a number is outside the range in which the noise and its accounting are sound."""
        number("privacy.clip_norm", self.clip_norm, SMALLEST, LARGEST)
        if self.is_noised:
            number("privacy.noise_multiplier", self.noise_multiplier, self.least_noise, LARGEST)
            number("privacy.delta", self.delta, LEAST_DELTA, MOST_DELTA)
        if self.device_adds_noise:
            whole_number("privacy.max_participations", self.max_participations, 1, MAX_RELEASES)

    def out_filters(self) -> list[Filter]:
        """Return the filters that the mode adds after a train config's own."""
        return []

    def clip_update(self, update: Tensors, loss: PrivateLoss | None) -> Tensors:
        """Clip an update to the clip norm, less the share of it that a private `loss` takes."""
        return clip(update, loss.room_left(self.clip_norm) if loss else self.clip_norm)

    # The host half.

    def noise_sum(self, sums: Tensors, state: Tensors, key: bytes) -> tuple[Tensors, Tensors]:
        """Return a round's `sums` with the noise that the host owes, and the state for the next round.

        The host owes none unless the mode `trusts_host`. Neither argument is changed. The 32-byte `key` must be secret
        and never used again, and the state is as secret, since it gives the noise away.
        """
        return sums, state

    def noise_in_sum(self, updates: int, rounds: int, version: int) -> float:
        """Return the deviation of the noise in a sum of counts or of private scores.

        The sum is of so many `updates`, in the latest `rounds` up to `version`.
        """
        return self.clip_norm * self.noise_multiplier * math.sqrt(rounds if self.trusts_host else updates)

    # The cost.

    @abstractmethod
    def epsilon_after(self, participations: int, rounds: int) -> float:
        """Return the ε, at `delta`, of a device that has sent that many updates in that many rounds."""

    @property
    def ceiling(self) -> float | None:
        """The most ε that any number of rounds can cost, or None if there is no such bound."""
        if self.max_participations is None:
            return self.epsilon
        return self.epsilon_after(self.max_participations, self.max_participations)

    def most_participations(self, rounds: int) -> int:
        """Return the most updates that one device can have in that many rounds, with at most one in each."""
        return min(self.max_participations or rounds, math.ceil(rounds / self.min_separation))

    def affordable_rounds(self, rounds: int) -> int:
        """Return how many of `rounds` the budget pays for. Only correlated noise puts a limit on them."""
        return rounds

    @property
    def has_price(self) -> bool:
        """Whether one update has a bounded cost, which a ledger can be charged."""
        return self.is_noised

    @abstractmethod
    def charge(self, ledger: Ledger) -> Ledger:
        """Return a device's ledger after one more update. It is unchanged unless the guarantee `has_price`."""

    @abstractmethod
    def allows(self, ledger: Ledger, updates: int) -> bool:
        """Return whether a device may send another update.

        `ledger` has already been charged for it, and `updates` is how many of this job's the host has accepted so far.
        """

    @abstractmethod
    def noise_to_signal(self, parameters: int, updates: float, rounds: int, examples: float | None) -> float | None:
        """Return the norm of all the noise in the last model, over the most that the updates could have moved it.

        The `updates` fill that many `rounds`, and a device has that many `examples` on average. The result is None if
        there is no noise, or if it depends on a number of examples that is not known.
        """

    # The statement is `words`, with these terms.

    def describe_terms(self) -> list[str]:
        terms = [f"clip norm {self.clip_norm:g}"]
        if self.is_noised:
            terms.append(f"noise multiplier {self.noise_multiplier:.4g}")
        if most := self.max_participations:
            terms.append(f"at most {most:,} update{'' if most == 1 else 's'} from a device")
        return terms
