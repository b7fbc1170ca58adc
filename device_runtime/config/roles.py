"""Checking, before any training, that each component can do what its place in the config asks of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from device_runtime.config.grammar import Declaration, Plan
from device_runtime.config.train_config import DEFAULT_EXECUTOR
from device_runtime.errors import ConfigError

_ROLES = {
    "in_filters": ("Filter", "filter"),
    "out_filters": ("Filter", "filter"),
    "handlers": ("EventHandler", "handle_event"),
    "executors": ("Executor", "execute"),
}


class Placed:
    """A component that works only from certain lists."""

    def check_places(self, places: Sequence[str]) -> str | None:
        """Given the lists that name it, raise a ConfigError if that is unsafe, or return a warning if it is idle."""
        raise NotImplementedError


def check_roles(plan: Plan, objects: Mapping[str, Any]) -> list[str]:
    """Refuse a component in the wrong place, and return warnings about those that will do nothing."""
    executors = list(plan.executors.values()) or [name for name in objects if name == DEFAULT_EXECUTOR]
    places = defaultdict(list)
    for place, names in {**plan.lists, "executors": executors}.items():
        for name in names:
            _check_role(place, plan.declarations[name], objects[name])
            places[name].append(place)

    used = set(places).union(*plan.needs.values())
    warnings = []
    for name, declaration in plan.declarations.items():
        component = objects[name]
        try:
            warning = component.check_places(places[name]) if isinstance(component, Placed) else None
        except ConfigError as error:
            raise ConfigError(f"{declaration}: {error}") from None
        # A trainer that no task names still tells the packager which loss and optimizer to compile.
        if not warning and name not in used and not has_method(component, "execute"):
            warning = f'nothing refers to it, so it has no effect; write "@{name}" where it belongs, or remove it'
        if warning:
            warnings.append(f"{declaration}: {warning}")
    return warnings


def has_method(component: Any, method: str) -> bool:
    return callable(getattr(component, method, None))


def _check_role(place: str, declaration: Declaration, component: Any) -> None:
    role, method = _ROLES[place]
    if not has_method(component, method):
        raise ConfigError(
            f"{place}: {declaration} is no {role}, since it has no {method}() method; name another component here"
        )
