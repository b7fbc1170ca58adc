"""The wheel, used from another folder by a Python that has only what pip would install with it."""

import json
import os
import shlex
import shutil
import sys
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from device_runtime.errors import FOLDERS, PACKAGES
from edge_sdk.cli import app
from tests.support.commands import Ended, spawn

ROOT = Path(__file__).parents[1]
WORK = ["init starter", "schema", "inspect job.edge"]
NEED_THE_HOST = [
    "demo",
    "package starter/job.yaml -o a.edge",
    "privacy starter/job.yaml",
    "audit starter/job.yaml",
    "analyze starter/job.yaml --out found",
    "stack starter/job.yaml",
    "sweep starter/job.yaml --out search",
    "emulate starter/job.yaml --out run",
    f"emulate starter/job.yaml --join http://127.0.0.1:1/join/job#{'a' * 32}.{'0' * 64}",
    "serve starter/job.yaml --out run",
    "submit starter/job.yaml --to fleet --population app",
    "export run --format numpy -o a.npz",
    "data info a.csv",
    "data convert a.csv a.sqlite",
]
NEED_THE_SERVER = [
    "serve starter/job.yaml --out run --bundle job.edge",
    "host --out fleet",
    "link fleet --population app",
    "admin run status",
    "report run",
]

EVERY_NAME = """
import importlib, pkgutil
import device_runtime, edge_sdk, edge_sdk.backends, edge_sdk.data

for module in pkgutil.walk_packages(device_runtime.__path__, "device_runtime."):
    if not module.name.endswith("executorch"):
        importlib.import_module(module.name)
for package in device_runtime, edge_sdk, edge_sdk.backends, edge_sdk.data:
    for name in package.__all__:
        try:
            getattr(package, name)
        except edge_sdk.EdgeError as error:
            print(f"{package.__name__}.{name}: {error}")
"""


EVERY_LINE = """
import contextlib, importlib.util, io, json, shlex, sys
from edge_sdk.cli import app

assert not importlib.util.find_spec("executorch")
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            app(shlex.split(line))
        except SystemExit as ending:
            status = ending.code
    print(json.dumps([status, out.getvalue(), err.getvalue()]))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("site"))


def install(wheel, site, *extras):
    """What pip would install, with links to this environment's copies in place of downloads."""
    wheel.extractall(site)
    link_dependencies(Distribution.at(next(site.glob("*.dist-info"))), site, extras)
    return site


def link_dependencies(dependent, site, extras):
    for requirement in map(Requirement, dependent.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("", *extras)):
            found = distribution(requirement.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_dependencies(found, site, requirement.extras)


def python(site, script, *args, cwd):
    return spawn(*args, command=[sys.executable, "-S", "-c", script], cwd=cwd, env=os.environ | {"PYTHONPATH": site})


def script_of(site, name):
    entry = Distribution.at(next(site.glob("edge_sdk-*"))).entry_points[name]
    return f"from {entry.module} import {entry.attr}; {entry.attr}()"


def test_it_holds_every_file_of_the_packages_with_their_types_and_nothing_else(wheel):
    paths = (path for folder in FOLDERS for path in folder.rglob("*") if path.parent.name != "__pycache__")
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(ROOT).as_posix() for path in paths if path.is_file() and path.name[0] != "."}
    assert shipped >= {f"{package}/py.typed" for package in PACKAGES}


def test_its_names_suit_systems_that_ignore_case_and_limit_paths(wheel):
    names = wheel.namelist()
    assert len({name.casefold() for name in names}) == len(names)
    assert max(map(len, names)) < 80
    assert not {part.split(".")[0].lower() for name in names for part in name.split("/")} & {"aux", "con", "nul", "prn"}


@pytest.mark.slow
def test_each_command_works_or_names_the_extra_in_one_line(site, tmp_path):
    commands = {command.name or command.callback.__name__ for command in app.registered_commands} | {"data"}
    assert {line.split()[0] for line in WORK + NEED_THE_HOST + NEED_THE_SERVER} == commands
    shutil.copy(ROOT / "tests/golden/v1/job.edge", tmp_path)
    for line in WORK + NEED_THE_HOST + NEED_THE_SERVER:
        ended = python(site, script_of(site, "edge-sdk"), *shlex.split(line), cwd=tmp_path)
        if line in WORK:
            assert (ended.status, ended.err) == (0, ""), line
        else:
            extra = "[host]" if line in NEED_THE_HOST else "[server]"
            assert ended.err.count("\n") == 1 and extra in ended.mistake, line
    assert "--state" in python(site, script_of(site, "edge-device"), "run", "--help", cwd=tmp_path).out


def test_a_device_is_whole_and_the_hosts_names_say_what_they_lack(site, tmp_path):
    ended = python(site, EVERY_NAME, cwd=tmp_path)
    assert (ended.status, ended.err) == (0, "")
    lacking = dict(line.split(": ", 1) for line in ended.out.splitlines())
    assert "edge_sdk.torch_hook" in lacking
    assert all(name.startswith("edge_sdk.") and "[host]" in message for name, message in lacking.items())


@pytest.mark.slow
@pytest.mark.extended
def test_the_host_needs_executorch_only_where_it_is_asked_for(wheel, tmp_path):
    site, job, on_executorch = tmp_path / "site", "starter/job.yaml", "--set emulator.engine=executorch"
    shutil.copy(ROOT / "tests/golden/v1/job.edge", tmp_path)
    work = {
        "init": "init starter",
        "default": f"package {job} -o a.edge --json",
        "named": f"package {job} -o a.edge --engines onnx",
        "emulate": f"emulate {job} --out run --set federation.rounds=1 --set emulator.workers=1",
        "export": "export run --format onnx -o a.onnx",
    }
    asks = [
        f"package {job} -o b.edge --engines onnx,executorch",
        f"emulate {job} --out other {on_executorch}",
        f"emulate {job} --join http://127.0.0.1:1/join/job#{'a' * 32}.{'0' * 64} {on_executorch}",
        f"serve {job} --out other {on_executorch}",
        "export run --format executorch -o a.pte",
    ]
    done = python(install(wheel, site, "host"), EVERY_LINE, *work.values(), *asks, cwd=tmp_path)
    assert done.status == 0, done.err
    ended = dict(zip([*work, *asks], (Ended(*json.loads(line)) for line in done.out.splitlines()), strict=True))
    assert ended["default"].json["engines"] == ["onnx"]
    for name in work:
        assert ended[name].status == 0, ended[name].err
        assert ("[executorch]" in ended[name].err) == (name == "default")
    for line in asks:
        assert ended[line].mistake.count("\n") == 1 and "[executorch]" in ended[line].mistake, line
