"""One run in MLflow, which is found again by a tag that holds its id."""

import time
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from edge_sdk.trackers.interface import MirroredRun, Point

_TAG = "edge_sdk.run"
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED"}


class MLflowSink:
    def __init__(self, run: MirroredRun) -> None:
        self._client = client = MlflowClient(run.settings["uri"])
        name = run.settings["experiment"] or run.job
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.`{_TAG}` = '{run.id}'")
        own = found[0] if found else client.create_run(experiment, tags={_TAG: run.id}, run_name=run.label)
        self._id, self._series = own.info.run_id, set(own.data.metrics)
        client.update_run(self._id, "RUNNING")
        client.log_batch(self._id, params=[Param(*each) for each in run.keys.items() if each[0] not in own.data.params])
        for key, value in run.keys.items():
            if own.data.params.get(key, value) != value:  # A parameter is for good, but a resume may add rounds.
                client.set_tag(self._id, key, value)

    def last_step(self, name: str) -> int:
        history = self._client.get_metric_history(self._id, name) if name in self._series else []
        return max((metric.step for metric in history), default=0)

    def write(self, points: Sequence[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for name, step, value in points]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, stopped: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(stopped, "FINISHED"))
