"""Privacy mode `dp_sgd`: each device clips its examples' gradients, and noises every training step.

The training loop that calls this class is `components.dp_sgd.DPSGDTrainer`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from device_runtime.config.arguments import number, whole_number
from device_runtime.privacy.accounting import LEAST_NOISE, ORDERS, divergences, epsilon_from
from device_runtime.privacy.guarantee import BUDGET_KEYS, SLACK, SMALLEST, Guarantee, Words
from device_runtime.privacy.ledger import Ledger, Steps
from device_runtime.privacy.mechanism import privatize_sum, uniform_stream
from device_runtime.tensors import Array, Tensors


class DPSGD(Guarantee):
    """DP-SGD (Abadi et al., 2016) on each device, with Rényi accounting (Mironov, Talwar and Zhang, 2019).

    The guarantee trusts only the device, and protects one example, not the person who owns many. Neighbours are a
    device's data with and without one example. It counts on amplification by sampling, so it assumes that each batch
    is a secret Poisson sample, and that an empty batch is noised like any other. It also assumes that the sample rate,
    the number of steps and the divisor are public, and that no example affects another's gradient, as under BatchNorm.
    """

    mode: Literal["dp_sgd"] = "dp_sgd"

    unit = "example"
    noises_steps = True
    job_keys = (*BUDGET_KEYS, "sample_rate", "steps")
    required_keys = ("sample_rate", "steps")
    least_noise = LEAST_NOISE
    words = Words(
        name="DP-SGD on each device",
        protects="one example from everyone, the host included",
        neighbours="a device's data with and without one example",
        trusted="only the device",
        disclosure="differential privacy, {budget}; "
        "this device adds the noise, which protects each example but not what many of them have in common",
        objection="protects single examples, and not the device",
        uncovered=(
            "a person with many examples, and what those have in common",
            "roughly how many examples a device has, since each one sampled adds to its time",
        ),
        remedy="raise privacy.sample_rate",
    )

    def check_ranges(self) -> None:
        super().check_ranges()
        number("privacy.sample_rate", self.sample_rate, 0, 1)
        whole_number("privacy.steps", self.steps, 1)

    def sample_batches(self, examples: int, key: bytes) -> Iterator[Array]:
        """Yield the rows of each step's batch, by tossing a coin for every example. The `key` must be secret."""
        assert self.sample_rate and self.steps
        coins = uniform_stream(key)
        for _ in range(self.steps):
            yield np.flatnonzero(coins(examples) < self.sample_rate)

    def noise_gradients(self, gradients: Iterable[Tensors], zeros: Tensors, key: bytes) -> Tensors:
        """Clip each example's gradient, and noise their sum. The 32-byte `key` must be secret, and never used again."""
        return privatize_sum(gradients, zeros, self.clip_norm, self.noise_multiplier, key)

    @property
    def score_noise(self) -> float:
        """The least noise with which a sum over held-back examples costs, at every order, no more than a task's steps.

        An example is either trained on or held back, so it pays for one of the two, and the task's charge covers both.
        """
        assert self.sample_rate and self.steps
        task = self.steps * divergences(self.sample_rate, self.noise_multiplier)
        return math.sqrt(np.max(ORDERS / (2 * np.maximum(task, SMALLEST))))

    def noise_scores(self, scores: Iterable[Tensors], zeros: Tensors, key: bytes) -> Tensors:
        """Clip each held-back example's scores to a norm of 1, and noise their sum, with a fresh and secret `key`."""
        return privatize_sum(scores, zeros, 1.0, self.score_noise, key)

    def noise_in_sum(self, updates: int, rounds: int, version: int) -> float:
        return self.score_noise * math.sqrt(updates)

    def epsilon_after(self, participations: int, rounds: int) -> float:
        assert self.sample_rate and self.steps
        step = divergences(self.sample_rate, self.noise_multiplier)
        return epsilon_from(participations * self.steps * step, self.delta)

    def charge(self, ledger: Ledger) -> Ledger:
        steps = Steps(sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier, count=self.steps)
        return ledger.charge_steps(steps)

    def allows(self, ledger: Ledger, updates: int) -> bool:
        """The budget belongs to the device's data, so the DP-SGD steps of earlier jobs count against it too."""
        assert self.ceiling is not None
        return Ledger(steps=ledger.steps).epsilon(self.delta) <= self.ceiling * (1 + SLACK)

    def noise_to_signal(self, parameters: int, updates: float, rounds: int, examples: float | None) -> float | None:
        if not (examples and self.steps and self.sample_rate):
            return None
        batch = self.sample_rate * examples
        return self.noise_multiplier * math.sqrt(parameters / (updates * self.steps)) / batch

    def describe_terms(self) -> list[str]:
        clipping, noise, *limits = super().describe_terms()
        return [clipping, noise, f"{self.steps:,} steps a task at sample rate {self.sample_rate:g}", *limits]
