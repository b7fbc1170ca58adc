import pytest

from device_runtime.machine import usable_memory

LINUX = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:  700 kB\n", "proc/self/status": "RssAnon:\t 300 kB\n"}


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/app\n", {"app/memory.max": "max\n"}, 1000 << 10),
        ("0::/slice/app\n", {"slice/app/memory.max": "900000\n", "slice/memory.max": "500000\n"}, 500_000),
        ("4:memory:/hidden\n1:cpu:/\n", {"memory/memory.limit_in_bytes": "400000\n"}, 400_000),
    ],
)
def test_memory_is_the_least_of_what_is_available_and_every_limit(tmp_path, groups, limits, expected):
    files = LINUX | {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == expected
