"""Privacy mode `ftrl`: the host noises each round's sum, with noise that is correlated from round to round."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import Literal

import numpy as np

from device_runtime.privacy.accounting import epsilon_for
from device_runtime.privacy.central import CentralDP
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.mechanism import chunks, gaussian_stream
from device_runtime.tensors import Array, Tensors

# The BLT parameters that Google publishes in federated-compute. Their coefficients never rise or go negative.
DECAYS = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
SCALES = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)
MAX_ROUNDS = 1_000_000


class DPFTRL(CentralDP):
    """DP-FTRL (Kairouz et al., 2021) with buffered linear Toeplitz (BLT) noise (McMahan et al., 2024).

    Each round takes back much of the noise that earlier rounds added, so less of it builds up in the model. In effect
    the host releases C·x + z, where x lists the rounds' sums, z is independent noise, and C is the lower triangular
    Toeplitz matrix of `coefficients`. The whole run is thus one Gaussian release, with the `sensitivity` below.

    The guarantee has the neighbours and the assumptions of `CentralDP`. It also assumes that the host keeps a device's
    updates `min_separation` versions apart, and keeps the noise's buffers secret.
    """

    mode: Literal["ftrl"] = "ftrl"  # type: ignore[assignment]

    is_correlated = True
    job_keys = (*CentralDP.job_keys, "min_separation")
    required_keys = ("min_separation",)
    max_rounds = MAX_ROUNDS
    words = CentralDP.words._replace(
        name="central differential privacy with correlated noise (DP-FTRL)",
        host_noise="correlated across rounds (DP-FTRL)",
    )

    def noise_sum(self, sums: Tensors, state: Tensors, key: bytes) -> tuple[Tensors, Tensors]:
        """Add this round's noise. For each tensor, the state holds a buffer of past noise for each of the `DECAYS`."""
        decays, scales = np.array(DECAYS)[:, None], np.array(SCALES)[:, None]
        deviation = self.clip_norm * self.noise_multiplier
        normals, noised, state = gaussian_stream(key), {}, dict(state)
        for name in sorted(sums):
            values, entry = np.array(sums[name], np.float64).reshape(-1), f"noise/{name}"
            state[entry] = buffers = state[entry].copy() if entry in state else np.zeros((len(DECAYS), values.size))
            for chunk in chunks(values.size):
                past = buffers[:, chunk]
                noise = deviation * normals(past.shape[1]) - (scales * past).sum(axis=0)
                past *= decays
                past += noise
                values[chunk] += noise
            noised[name] = values.reshape(np.shape(sums[name]))
        return noised, state

    def noise_in_sum(self, updates: int, rounds: int, version: int) -> float:
        totals = _accumulated_responses(version)
        totals[rounds:] -= totals[:-rounds].copy()  # An earlier draw counts only by what it adds in these rounds.
        return self.clip_norm * self.noise_multiplier * float(np.linalg.norm(totals))

    def epsilon_after(self, participations: int, rounds: int) -> float:
        mu = sensitivity(rounds, self.min_separation, participations) / self.noise_multiplier
        return epsilon_for(mu, self.delta)

    @property
    def ceiling(self) -> float | None:
        """Every later round costs a little more, so only a budget bounds ε."""
        return self.epsilon

    def affordable_rounds(self, rounds: int) -> int:
        if self.affords(rounds):
            return rounds
        return bisect_left(range(1, rounds + 1), True, key=lambda version: not self.affords(version))

    def affords(self, rounds: int) -> bool:
        return self.epsilon is None or self.epsilon_after(self.most_participations(rounds), rounds) <= self.epsilon

    @property
    def has_price(self) -> bool:
        return self.epsilon is not None

    def charge(self, ledger: Ledger) -> Ledger:
        return ledger.charge_central(_price(self) / self.noise_multiplier**2) if self.has_price else ledger

    def noise_to_signal(self, parameters: int, updates: float, rounds: int, examples: float | None) -> float:
        return self.noise_multiplier * math.sqrt(parameters * np.sum(_accumulated_responses(rounds) ** 2)) / updates

    def describe_terms(self) -> list[str]:
        return [*super().describe_terms(), f"{self.min_separation:,} or more rounds apart"]


def coefficients(rounds: int) -> Array:
    """Return the first column of C, for a run of that many rounds."""
    steps = np.arange(max(rounds - 1, 0))
    later = sum(scale * decay**steps for decay, scale in zip(DECAYS, SCALES, strict=True))
    return np.concatenate([[1.0], np.asarray(later)])[:rounds]


@lru_cache(maxsize=64)
def sensitivity(rounds: int, separation: int, participations: int) -> float:
    """Return the most that one device can move C·x, in clip norms.

    The coefficients never rise, so the worst that a device can do is to take part as early as it may.
    """
    if not (rounds and participations):
        return 0.0
    separation = min(separation, rounds)
    turns = math.ceil(rounds / separation)
    padded = np.pad(coefficients(rounds), (0, turns * separation - rounds))
    # Row i sums the copies that are shifted by 0 to i separations. Copies past the last participation are taken away.
    copies = padded.reshape(turns, separation).cumsum(axis=0)
    copies[participations:] -= copies[:-participations].copy()
    return float(np.linalg.norm(copies.reshape(-1)[:rounds]))


@lru_cache(maxsize=16)
def _price(guarantee: DPFTRL) -> float:
    """Return the squared sensitivity that a device charges itself for each update.

    Correlated updates have no separate costs. The price is the highest average cost of any number of updates, in the
    longest run that the budget affords. So a device has paid enough wherever it stops.
    """
    horizon = 1
    while horizon < MAX_ROUNDS and guarantee.affords(horizon):
        horizon = min(2 * horizon, MAX_ROUNDS)
    rounds = max(guarantee.affordable_rounds(horizon), 1)
    price, fewest, limit = 1.0, 1, guarantee.most_participations(rounds)
    while fewest <= limit:  # Sensitivity grows with the updates, so one figure bounds all counts from fewest to most.
        most = min(fewest + fewest // 32, limit)
        price = max(price, sensitivity(rounds, guarantee.min_separation, most) ** 2 / fewest)
        fewest = most + 1
    return price


def _accumulated_responses(rounds: int) -> Array:
    """Return how much of one fresh draw is left in the sum of all the noise, after each of that many rounds."""
    decays, scales = np.array(DECAYS), np.array(SCALES)
    buffers, responses = np.zeros(len(decays)), np.empty(rounds)
    for step in range(rounds):
        responses[step] = (step == 0) - scales @ buffers
        buffers = decays * buffers + responses[step]
    return responses.cumsum()
