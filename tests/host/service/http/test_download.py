"""The operator's download of a job: what the zip holds, and what it must not."""

import json
import zipfile
from io import BytesIO

import numpy as np
import pytest
import safetensors.numpy

from host.service.access import ADMIN_JOBS
from tests.support.service import serving
from tests.support.standing import members, standing


def unzipped(answer):
    assert answer.status == 200, answer.content
    with zipfile.ZipFile(BytesIO(answer.content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def value_in(files):
    [value] = np.unique(safetensors.numpy.load(files["model.safetensors"])["w"])
    return value


def test_a_running_job_gives_any_kept_version_and_no_secret(tmp_path):
    with serving(tmp_path, devices_per_round=1) as peer:
        assert peer.send(*peer.at_work(), 7).json
        route = f"{ADMIN_JOBS}/{peer.link.id}/download"
        newest, first = (unzipped(peer.ask("GET", route + query, peer.admin_token)) for query in ("", "?version=0"))
        assert peer.ask("GET", f"{route}?version=2", peer.admin_token).refusal[1] == "unknown_blob"
        assert peer.ask("GET", route, peer.link.token).refusal[1] == "bad_token"
        secrets = peer.link.token, peer.admin_token, "/join/"
    assert set(newest) == {"download.json", "model.safetensors", "history.jsonl", "report.html", "bundle.edge"}
    assert [(json.loads(each["download.json"])["version"], value_in(each)) for each in (first, newest)] == [
        (0, 0),
        (1, 7),
    ]
    assert newest["bundle.edge"] == (peer.folder / "bundle.edge").read_bytes()
    assert newest["history.jsonl"] == (peer.folder / "history.jsonl").read_bytes()
    assert b"Running, with 1 of 10 rounds done" in newest["report.html"]
    assert not [secret for secret in secrets for content in newest.values() if secret.encode() in content]


@pytest.mark.slow
def test_a_job_that_ended_before_the_host_started_can_be_downloaded(tmp_path):
    with standing(tmp_path) as host:
        [member], job = members(host, host.found(), 1), host.submit(rounds=1, devices_per_round=1)
        member.train(job, 3)
        host.ended(job)
    with standing(tmp_path) as host:
        files = unzipped(host.call("GET", f"{ADMIN_JOBS}/{job}/download"))
    assert value_in(files) == 3
    assert b'data-state="finished"' in files["report.html"]
