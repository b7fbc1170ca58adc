"""The `tracking` section of a job, which names the experiment trackers that get a copy of its history."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from device_runtime.schema import Schema, Switchable

_Text = Annotated[str, Field(min_length=1)]


def _standing_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str | Path) else value)


class TensorBoardSettings(Schema):
    folder: Path | None = None
    """A folder that gets one folder of events for each run. By default the events go in the run's own `tensorboard`."""


class MLflowSettings(Schema):
    uri: _Text | None = Field(None, repr=False)
    """The tracking server or the database. By default MLflow chooses, by `MLFLOW_TRACKING_URI` if that is set."""
    experiment: _Text | None = None
    """The experiment, which is made if it is missing. By default the job's name."""


class TrackingSettings(Schema):
    tensorboard: Annotated[TensorBoardSettings | None, Switchable, _standing_for("folder")] = None
    """Writes TensorBoard's event files."""
    mlflow: Annotated[MLflowSettings | None, Switchable, _standing_for("uri")] = None
    """Logs to MLflow."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        is_listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names, True) if is_listed else value
