"""Optimizers and losses, as a device sees them: inert records.

The packager compiles them into the program. A device accepts any name, so a new one needs no app update.
"""

from dataclasses import dataclass, field
from typing import Any

from device_runtime.config import ComponentResolver


@dataclass(frozen=True)
class Compiled:
    type: str
    """Such as `Optimizer.SGD`."""
    name: str
    """What the config calls it."""
    args: dict[str, Any] = field(default_factory=dict)


class Optimizer(Compiled):
    pass


class Loss(Compiled):
    pass


COMPILED_FAMILIES = {"Optimizer": Optimizer, "Loss": Loss}


class CompiledResolver(ComponentResolver):
    def resolve(self) -> Compiled:
        return COMPILED_FAMILIES[self.comp_type.partition(".")[0]](self.comp_type, self.comp_name, self.comp_args)
