from functools import partial

import pytest

import edge_sdk
from edge_sdk.starters import table
from tests.support.commands import call


@pytest.fixture
def cli(capfd):
    return partial(call, capfd)


@pytest.fixture
def starter(tmp_path, monkeypatch):
    """The working folder, holding what `init` writes."""
    table.write(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def starter_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    table.write(folder)
    return edge_sdk.package(folder / "job.yaml", folder / "starter.edge")
