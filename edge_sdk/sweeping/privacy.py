"""What choosing by a sweep costs in privacy.

Every trial trains on the same devices, and the choice depends on them all. So the trials compose, as one device's
ledger would have them. Each is charged as if it had run to its end, since where it stopped depends on the data too.
"""

import math
from collections.abc import Sequence
from typing import Any

from device_runtime.privacy.accounting import mu_for
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.ledger import Ledger, Steps
from edge_sdk.sweeping.folder import Cost
from host import figures
from host.records import PROTECTS_NOBODY
from host.settings import Federation, ScoreSource

_SCORES = {
    "test": "That ε does not cover the test data, whose exact scores made the choice: it must be public, or its scores "
    "private by other means.",
    "devices": "The devices' scores that made the choice came with their noised updates, so that ε covers them.",
}


def cost_of(guarantee: Guarantee | None, federation: Federation, *, has_fleet: bool, is_seeded: bool) -> Cost:
    if not (guarantee and guarantee.is_noised):
        return Cost(ledger=Ledger().expose())
    rounds = guarantee.affordable_rounds(federation.rounds)
    updates = guarantee.most_participations(rounds)
    if guarantee.device_adds_noise and (federation.mode == "async" or has_fleet):
        updates = guarantee.max_participations or updates  # A device may then pay for several tasks of one version.
    if guarantee.steps:
        terms = guarantee.model_dump(include={"sample_rate", "noise_multiplier"})
        ledger = Ledger().charge_steps(Steps(**terms, count=updates * guarantee.steps))
    else:
        mu_squared = mu_for(guarantee.epsilon_after(updates, rounds), guarantee.delta) ** 2
        ledger = Ledger().charge_central(mu_squared) if guarantee.trusts_host else Ledger().charge(mu_squared)
    return Cost(ledger=ledger, delta=guarantee.delta, is_seeded=is_seeded)


def composed(costs: Sequence[Cost]) -> dict[str, Any] | None:
    """Return the ε of all these trials at their least δ, or None if none has noise. It is None if some have none."""
    if not (deltas := [cost.delta for cost in costs if cost.delta]):
        return None
    ledgers = [cost.ledger for cost in costs]
    total = Ledger(
        mu_squared=sum(each.mu_squared for each in ledgers),
        central_mu_squared=sum(each.central_mu_squared for each in ledgers),
        steps=tuple(steps for each in ledgers for steps in each.steps),
        unprotected=sum(each.unprotected for each in ledgers),
    )
    epsilon = total.epsilon(min(deltas))
    return {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": min(deltas),
        "trials": len(costs),
        "epsilon_of_one": max(cost.ledger.epsilon(min(deltas)) for cost in costs if cost.delta),
        "scope": total.scope,
    } | ({"seeded_noise": PROTECTS_NOBODY} if any(cost.is_seeded for cost in costs) else {})


def statement(privacy: dict[str, Any], source: ScoreSource) -> list[str]:
    """Return the sentences that say what a `composed` figure means."""
    if privacy["epsilon"] is None:
        return [
            "Some trials had no noise, so no ε covers the choice among them, nor the best job's model on this data."
        ]
    total, one = figures.number(privacy["epsilon"]), figures.number(privacy["epsilon_of_one"])
    return [
        f"Choosing among {figures.count(privacy['trials'], 'trial')} costs up to ε = {total} at δ = "
        f"{privacy['delta']:g} ({privacy['scope']}), where one run costs up to {one}.",
        "If the sweep's data is private, state that ε for the best trial. On public or made-up data, it costs nothing.",
        _SCORES[source],
        *(
            ["But its noise was seeded, so anyone can recompute it, and it protects nobody."]
            if "seeded_noise" in privacy
            else []
        ),
    ]
