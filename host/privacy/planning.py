"""The `privacy` section of a job, and how what it asks for is settled into the numbers of a guarantee."""

from bisect import bisect_left
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, model_validator

from device_runtime.errors import EdgeError
from device_runtime.privacy.accounting import bracket
from device_runtime.privacy.guarantee import (
    DEFAULT_EPSILON,
    DEFAULT_RELEASES,
    LARGEST,
    MAX_RELEASES,
    SMALLEST,
    Guarantee,
    Mode,
)
from device_runtime.privacy.modes import MODES
from device_runtime.privacy.secagg.messages import SecureTerms
from device_runtime.schema import Amount, Count, Schema, Switchable
from host.settings import Federation

MAX_STEPS = 100_000

_MARGIN = 1 + 1e-9  # With this much more noise, the budget also holds on a machine that rounds differently.

Bounded = Annotated[Amount, Field(ge=SMALLEST, le=LARGEST)]


class PrivacySettings(Schema):
    mode: Mode
    """Who adds noise: each device (`local`, `dp_sgd`), the host (`central`, `ftrl`), or nobody, in a secure sum.
    Only `analyze` does without it."""
    clip_norm: Bounded = 1.0
    """The bound on the L2 norm of an update or, under dp_sgd, of one example's gradient."""
    noise_multiplier: Bounded | None = None
    """The noise's standard deviation, in clip norms. By default, the least that meets `epsilon`."""
    epsilon: Bounded | None = None
    """The budget of the whole job. It is 8 if `noise_multiplier` is left out too."""
    delta: Annotated[Amount, Field(ge=1e-30, le=0.5)] = 1e-6
    """The δ of the guarantee. Keep it below one over the number of devices."""
    max_participations: Annotated[Count, Field(le=MAX_RELEASES)] = DEFAULT_RELEASES
    """The most updates from one device."""
    min_separation: Count | None = None
    """Under ftrl: the least difference between the versions that two updates of one device go into."""
    sample_rate: Annotated[Amount, Field(le=1)] | None = None
    """Under dp_sgd: each example's chance of being in a step's batch."""
    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    """Under dp_sgd: the steps in each task."""
    secure_aggregation: Annotated[SecureTerms | None, Switchable] = None
    """`true`, or a map of settings, to hide single updates from the host by SecAgg+."""

    @property
    def kind(self) -> type[Guarantee]:
        """The class of the guarantee that these settings ask for."""
        return MODES[self.mode]

    @model_validator(mode="after")
    def _keys_fit_the_mode(self) -> Self:
        for key, value in self:
            modes = [mode for mode, kind in MODES.items() if key in kind.job_keys]
            if modes and self.mode not in modes and key in self.model_fields_set and value is not None:
                raise ValueError(
                    f"{key} belongs to mode {' or '.join(modes)}, not {self.mode}; remove it or change the mode"
                )
        for key in self.kind.required_keys:
            if getattr(self, key) is None:
                way_out = "change the mode" if self.kind.is_noised else "remove the section"
                raise ValueError(f"mode {self.mode} needs {key}; add it, or {way_out}")
        if self.noise_multiplier and self.noise_multiplier < (least := self.kind.least_noise):
            raise ValueError(f"noise_multiplier under {least} gives no privacy to speak of; raise it")
        return self


@lru_cache(maxsize=16)
def settle(settings: PrivacySettings, rounds: int) -> Guarantee:
    """Return the guarantee that `settings` ask for. Raises EdgeError if the budget cannot be met.

    It depends on `rounds` only if the noise multiplier is left out, and so has to be solved for.
    """
    kind = settings.kind
    if rounds > kind.max_rounds:
        raise EdgeError(f"mode {settings.mode} is limited to {kind.max_rounds:,} rounds; lower federation.rounds")
    keys = ("mode", "clip_norm", *kind.job_keys)
    guarantee = kind(**{key: value for key, value in settings if key in keys and value is not None})
    if not kind.is_noised or (budget := budget_of(settings)) is None:
        return guarantee
    noise_multiplier = settings.noise_multiplier or _least_noise(guarantee, budget, rounds)
    return _within(guarantee.replace(noise_multiplier=noise_multiplier, epsilon=budget), budget)


def budget_of(settings: PrivacySettings) -> float | None:
    """Return the job's ε, which has a default unless the job sets its noise instead."""
    return settings.epsilon or (None if settings.noise_multiplier else DEFAULT_EPSILON)


def for_cohort(guarantee: Guarantee, federation: Federation) -> Guarantee:
    """Fix a secure sum's fewest survivors, if the job fixes its cohort. Raises EdgeError if the two do not fit."""
    if not guarantee.secure_aggregation:
        return guarantee
    try:
        settled = guarantee.secure_aggregation.settled(federation.cohort)
    except ValueError as error:
        raise EdgeError(f"secure_aggregation: {error}") from None
    return guarantee.replace(secure_aggregation=settled) if federation.devices_per_round else guarantee


def with_quorum(federation: Federation, guarantee: Guarantee | None) -> Federation:
    """Raise `min_updates` so that a round past its deadline still waits for enough updates to unmask a secure sum."""
    if not (guarantee and (terms := guarantee.secure_aggregation)):
        return federation
    fewest = max(federation.min_updates, terms.survivors_in(federation.cohort), terms.threshold or 0)
    return federation.replace(min_updates=fewest)


def _least_noise(guarantee: Guarantee, budget: float, rounds: int) -> float:
    participations = guarantee.most_participations(rounds)

    def is_enough(noise: float) -> bool:
        trial = guarantee.replace(noise_multiplier=noise)
        return noise >= guarantee.least_noise and trial.epsilon_after(participations, rounds) <= budget

    if not is_enough(LARGEST):
        raise EdgeError(f"no amount of noise reaches epsilon {budget:g} at delta {guarantee.delta:g}; raise one")
    return bracket(is_enough)[1] * _MARGIN


def _within(guarantee: Guarantee, budget: float) -> Guarantee:
    """Lower `max_participations` to what the budget pays for. Correlated noise limits the rounds instead."""
    if (first := guarantee.epsilon_after(1, 1)) > budget:
        raise EdgeError(
            f"at noise_multiplier {guarantee.noise_multiplier:g}, one update costs epsilon {first:.4g}, which is over "
            f"epsilon {budget:g}; raise one of the two, or leave one out"
        )
    if guarantee.is_correlated:
        return guarantee
    counts = range(1, (guarantee.max_participations or 1) + 1)
    affordable = bisect_left(counts, True, key=lambda count: guarantee.epsilon_after(count, count) > budget)
    return guarantee.replace(max_participations=affordable)
