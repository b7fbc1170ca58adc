"""`sweep`: searching a job's keys, with one emulated run for each trial. `run.py` holds the loop.

Trials run one after another, each on all the workers. What a trial is, and whether it is stopped, depends only on the
trials before it. So a sweep is the same on any number of workers, and however often it is interrupted.
"""
