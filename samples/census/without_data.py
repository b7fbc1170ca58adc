"""Train on the census from a host that has no data, and knows of it only what a private analysis has found."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import edge_sdk
from samples.census.__main__ import SOURCE, prepare

FOLDER = Path(__file__).parent
EDGE_SDK = sys.executable, "-m", "edge_sdk"


def train(out: Path) -> int:
    """Serve host.yaml with the statistics in `out`, to emulated devices that hold the rows, and return its status."""
    statistics, run = (out / "statistics").absolute(), out / "run"
    (link := run / "join.txt").unlink(missing_ok=True)
    serve = "serve", FOLDER / "host.yaml", "--set", f"columns={statistics}", "--out", run, "--overwrite"
    rows = "--set", f"data.columns={statistics}", "--set", "data.test_fraction=null"
    with subprocess.Popen([*EDGE_SDK, *serve]) as host:
        try:
            while host.poll() is None and not link.exists():
                time.sleep(0.1)
            if host.poll() is None:
                subprocess.run(
                    [*EDGE_SDK, "emulate", FOLDER / "job.yaml", *rows, "--join", link], stdout=sys.stderr, check=True
                )
            return host.wait()
        finally:
            host.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m samples.census.without_data", description=__doc__)
    parser.add_argument("--out", "-o", type=Path, default="runs/census-without-data", help="default: %(default)s")
    parser.add_argument("--data", metavar="PATH_OR_URL", default=SOURCE, help="default: %(default)s")
    options = parser.parse_args()
    try:
        prepare(FOLDER, options.data)
        fleet = {"partition": {"type": "iid", "clients": 3000}, "test_fraction": None}
        found = edge_sdk.analyze(FOLDER / "job.yaml", options.out / "statistics", data=fleet, privacy={"epsilon": 1})
    except (edge_sdk.EdgeError, OSError) as mistake:
        parser.exit(2, f"error: {mistake}\n")
    print(f"The statistics of {found.devices:,} devices are in {found.folder / 'report.html'}", file=sys.stderr)
    sys.exit(train(options.out))
