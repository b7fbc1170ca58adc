"""Who trains when, and when a round is over: the rules, with no sockets, clock or disk."""

from host.coordinator.federation import Federation

__all__ = ["Federation"]
