import runpy
import shutil
from pathlib import Path

from tests.support.commands import call

SAMPLE = Path(__file__).parents[2] / "samples" / "private_digits"


def test_the_sample_learns_under_its_noise(tmp_path, capfd):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    runpy.run_path(folder / "prepare.py")
    brief = ("--set", "federation.rounds=12")
    run = call(capfd, "emulate", folder / "job.yaml", "--out", tmp_path / "run", *brief, "--json").json
    assert run["metrics"]["accuracy"] > 0.65  # Guessing gives 0.5, give or take 0.03.
    assert 0 < run["privacy"]["epsilon"] <= 8
