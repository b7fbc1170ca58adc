"""Copying a run's history to TensorBoard and MLflow.

The history's file is the truth, and a tracker is a mirror that catches up with it. Each mirror is a process of its own,
so that no tracker's library, however slow or broken, shares anything with the run. `feeding.py` starts those processes,
and `mirror.py` is their program.
"""
