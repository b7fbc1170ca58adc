"""The manual's commands and snippets work. See reader.py for how each kind of block is tried."""

import ast
import re
import shutil
import sys
import tomllib

import pytest
import typer

import edge_sdk
from device_runtime.cli import app as device_app
from edge_sdk.cli import app as sdk_app
from edge_sdk.emulator.backends.base import Backend
from edge_sdk.starters import table
from tests.docs.reader import SHELLS, Reader, commands, resembles
from tests.support.backends import InProcess
from tests.support.manual import MANUAL, ROOT, blocks, code_spans, name_of

APPS = {"edge-sdk": sdk_app, "edge-device": device_app}
BLOCKS = [block for page in MANUAL for block in blocks(page)]
FROM_NOTHING = ("README.md", "docs/quickstart.md")
MOST_NOT_RUN = 20


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    """What most pages take for granted: the files of `edge-sdk init .`, and a run of them in runs/first."""
    folder = tmp_path_factory.mktemp("starter")
    table.write(folder)
    edge_sdk.emulate(folder / "job.yaml", folder / "runs/first", backend=InProcess(), progress=False)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", list(dict.fromkeys(block.page for block in BLOCKS)), ids=name_of)
def test_a_reader_can_follow_it(page, request, tmp_path, monkeypatch, capfd):
    if name_of(page) not in FROM_NOTHING:
        shutil.copytree(request.getfixturevalue("starter"), tmp_path, dirs_exist_ok=True)
        monkeypatch.setattr("edge_sdk.emulator.run.ProcessBackend", InProcess)
    monkeypatch.setattr(Backend, "capacity", lambda self: 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with Reader(capfd) as reader:
        reader.callback(sys.modules.pop, "model", None)
        for block in blocks(page):
            try:
                if not block.excuse:
                    reader.follow(block)
            except BaseException as error:
                error.add_note(f"In the block at {block}")
                raise
        reader.finish()


def unknown_words(words):
    """The subcommands and options of one of our commands that it does not have."""
    command = typer.main.get_command(APPS[words[0]])
    rest = words[1:]
    while hasattr(command, "commands") and rest and rest[0][0].islower():
        if (name := rest.pop(0)) not in command.commands:
            return [name]
        command = command.commands[name]
    known = {"--help", *(name for option in command.params for name in [*option.opts, *option.secondary_opts])}
    return [option for option in re.findall(r"(?<![^ \[])--?[a-z][\w-]*", " ".join(rest)) if option not in known]


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_even_commands_that_are_not_run_exist(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    typed = [words for block in blocks(page) if block.language in SHELLS for words, _ in commands(block)]
    for words in [*typed, *map(str.split, code_spans(page))]:
        match words:
            case ["edge-sdk" | "edge-device", *_]:
                assert unknown_words(words) == [], words
            case ["make", target]:
                assert target in targets
            case ["pip", "install", *rest]:
                for named in re.findall(r"(?:\.|edge-sdk|\.whl)\[(.+?)]", " ".join(rest)):
                    assert set(named.split(",")) <= extras.keys()
        for word in words:
            assert not re.fullmatch(r"benchmarks/\w+\.py", word) or (ROOT / word).exists(), word


def test_the_page_of_commands_lists_them_all():
    spans = code_spans(ROOT / "docs/reference/commands.md")
    listed = {span.split()[1] for span in spans if span.startswith("edge-sdk ")}
    assert typer.main.get_command(sdk_app).commands.keys() - listed == set()


def options_of(command):
    yield from (max(option.opts, key=len) for option in command.params if option.param_type_name == "option")
    for subcommand in getattr(command, "commands", {}).values():
        yield from options_of(subcommand)


@pytest.mark.parametrize("program", APPS)
def test_the_manual_mentions_every_option(program):
    mentioned = {word for page in MANUAL for word in re.findall(r"--[\w-]+", page.read_text(encoding="utf-8"))}
    assert set(options_of(typer.main.get_command(APPS[program]))) - mentioned == set()


def test_few_blocks_are_excused_and_each_with_reason():
    excused = [block for block in BLOCKS if block.excuse]
    for block in excused:
        if block.language == "python":
            ast.parse(block.text, str(block))
        if block.excuse.startswith("run by "):
            assert block.page.name in (ROOT / block.excuse.removeprefix("run by ")).read_text(encoding="utf-8"), block
    assert sum(block.excuse.startswith("not run") for block in excused) <= MOST_NOT_RUN


@pytest.mark.parametrize(
    ("shown", "same"),
    [
        ("Run  Finished 5 rounds\nTraffic  1.2 MB", True),
        ("Run ...", True),
        ("Run  Stopped after 40 rounds\n...", False),
        ("Run  Finished 40 rounds", False),
        ("...\nModel  m.onnx", False),
    ],
)
def test_only_figures_may_differ_from_what_a_page_shows(shown, same):
    assert resembles("Run      Finished 40 rounds\nTraffic  613 kB\n", shown) is same


def test_a_misspelt_command_is_noticed():
    assert unknown_words(["edge-sdk", "data", "inform", "x"]) == ["inform"]
    assert unknown_words(["edge-sdk", "emulate", "job.yaml", "--out", "run", "[--rounds", "5]"]) == ["--rounds"]
