"""What a device costs: the time from its start to its first request, and its peak memory over a job. Not for Windows.

    python benchmarks/device.py EDGE_DEVICE LINK DATA

EDGE_DEVICE is the command to measure, best from an environment with no extras. LINK is a job that it can finish alone.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from device_runtime.protocol.link import JoinLink

REPEATS = 9


def seconds_for_help(command: str) -> float:
    began = time.perf_counter()
    subprocess.run([command, "--help"], check=True, capture_output=True)
    return time.perf_counter() - began


def seconds_to_first_request(command: str, link: str, data: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as state:
        listener.settimeout(30)
        here = replace(JoinLink.parse(link), base=f"http://127.0.0.1:{listener.getsockname()[1]}", certificate=None)
        arguments = [command, "run", here.text(), "--data", data, "--state", state]
        began = time.perf_counter()
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            try:
                with listener.accept()[0] as connection:
                    connection.recv(1)
                    return time.perf_counter() - began
            finally:
                process.kill()


def peak_megabytes(command: str, link: str, data: str) -> float:
    with tempfile.TemporaryDirectory() as state:
        arguments = [command, "run", link, "--data", data, "--state", state]
        _, status, usage = os.wait4(os.posix_spawnp(command, arguments, os.environ), 0)
    if status:
        sys.exit("the device did not finish the job")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main(command: str, link: str, data: str) -> None:
    for name, times in {
        "--help": [seconds_for_help(command) for _ in range(REPEATS)],
        "first request": [seconds_to_first_request(command, link, data) for _ in range(REPEATS)],
    }.items():
        print(f"{name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    print(f"peak resident: {peak_megabytes(command, link, data):.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
