"""Cutting a small model into stages, as a budget would a large one."""

from contextlib import contextmanager

import pytest

from exporters.staging import planning
from exporters.staging.schedule import Schedule
from host.packager import budget


@contextmanager
def always_cut(thrift=1.0, segment_bytes=8_000, rows=None, summarises=False):
    """Every bundle gets short stages, unmeasured. They recompute nothing at a `thrift` of 0, and all they can at 1.

    With `rows`, a batch is taken in slices of so many, wherever that is exact. With `summarises`, a job that has a
    budget summarises its predictions, however small they are.
    """

    def in_stages(planner, room):
        is_sliced = rows and planner._can_cut and planner._row_slices.is_exact
        return planner._by_rows(rows, room) if is_sliced else plan(planner, room)

    parts, plan = Schedule.parts, planning.Planner.in_stages
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "SLICE_BYTES", segment_bytes)
        patch.setattr(planning.Planner, "_schedule", property(lambda self: Schedule(self._step, 2 * segment_bytes)))
        patch.setattr(Schedule, "parts", lambda self, _: parts(self, round(thrift * self.most_thrift)))
        patch.setattr(budget, "fit", lambda programs, manifest, _: programs.emit(manifest, 0)[:2])
        patch.setattr(planning, "_ROW_SLICES", ())
        patch.setattr(planning.Planner, "in_stages", in_stages)
        if summarises:
            patch.setattr(budget, "_is_large", lambda size, budget: True)
        yield
