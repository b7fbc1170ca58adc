import pytest
from pydantic import ValidationError

from device_runtime.bundle.resources import DeviceSettings
from device_runtime.schema import explain


@pytest.mark.parametrize(
    ("typed", "size"),
    [("400MB", 4e8), ("400 mb", 4e8), ("1.5GB", 1.5e9), ("512MiB", 2**29), (400_000_000, 4e8), (4e8, 4e8)],
)
def test_a_size_is_read_as_people_type_it(typed, size):
    settings = DeviceSettings(max_memory=typed)
    assert settings.max_memory == size
    assert DeviceSettings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_memory": 400}, "max_memory: is 400 bytes; give its unit, as in 400MB"),
        ({"max_memory": "400M"}, "max_memory: should be a size such as 400MB"),
        ({"max_memory": "-1GB"}, "max_memory: should be a size such as 400MB"),
        ({"max_memory": True}, "max_memory: should be a size such as 400MB"),
        ({"max_memory": "0MB"}, "max_memory: should be from 1MB"),
        ({"threads": 0}, "threads: should be greater than 0"),
        ({"threads": 65}, "threads: should be less than or equal to 64"),
    ],
)
def test_a_mistake_is_refused_with_its_key(keys, message):
    with pytest.raises(ValidationError) as caught:
        DeviceSettings(**keys)
    assert explain(caught.value).startswith(message)
