"""What Edge SDK installs, for telling its own code and warnings from a user's."""

from pathlib import Path

PACKAGES = ("device_runtime", "edge_sdk", "exporters", "host")
FOLDERS = tuple(Path(__file__).parents[1] / package for package in PACKAGES)
