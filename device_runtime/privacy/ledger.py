"""The privacy that a device has spent. It belongs to the device's data, so it carries over from job to job."""

import math
from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt

from device_runtime.privacy.accounting import epsilon_for
from device_runtime.schema import Schema


class Ledger(Schema):
    releases: NonNegativeInt = 0
    mu_squared: NonNegativeFloat = 0.0
    """The sum over all releases, which is all that ε depends on, whatever terms each was made under."""

    def charge(self, mu_squared: float) -> Self:
        return self.replace(releases=self.releases + 1, mu_squared=self.mu_squared + mu_squared)

    def epsilon(self, delta: float) -> float:
        """The ε spent so far, at this δ."""
        return epsilon_for(math.sqrt(self.mu_squared), delta)
