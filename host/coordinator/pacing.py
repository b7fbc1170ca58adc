"""When a device with nothing to do should ask again.

Each hint books the next free moment in a diary that has `CHECK_INS_PER_SECOND` of them. A small fleet never fills it,
and waits only the shortest time. A large one queues, however it arrived, and nobody has to know its size.
"""

CHECK_INS_PER_SECOND = 1000
SHORTEST_WAIT = 0.2
LONGEST_WAIT = 1000.0
"""Enough for a million devices. It is also the most that devices which ignore their hints can cost the others."""


class Pacer:
    def __init__(self) -> None:
        self._booked_until = float("-inf")

    def hint(self, now: float, draw: float) -> float:
        """Seconds to wait, given a uniform `draw` from [0, 1).

        A device that has just reported needs one too, or it would take its own place back before any other could.
        """
        queue = min(max(self._booked_until - now, 0) + 1 / CHECK_INS_PER_SECOND, LONGEST_WAIT)
        self._booked_until = now + queue
        # The jitter grows with the queue, so that devices do not keep their order, and their luck, for ever.
        return queue + SHORTEST_WAIT + (draw - 0.5) * (SHORTEST_WAIT + queue / 5)
