"""An analysis of a standing host's population, whose members are real devices."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import edge_sdk
from device_runtime import Device, PrivacyPolicy
from device_runtime.privacy.ledger import Ledger
from edge_sdk.analytics.fleets import HostedFleet
from host.service.admin_client import PopulationClient
from tests.support.analytics import COLUMNS, assert_finds_what_is_there, records, write_table
from tests.support.following import memory_in
from tests.support.hosting import eventually
from tests.support.standing import standing

DEVICES = 12


@pytest.mark.slow
def test_members_answer_through_a_secure_sum_and_pay_once_however_often_it_is_run(tmp_path):
    rows = records(DEVICES)
    keys = {"analysis": {"columns": COLUMNS, "min_devices": 2}, "privacy": {"epsilon": 1e6}}
    with ThreadPoolExecutor(1) as thread, standing(tmp_path) as host:
        link = edge_sdk.link(host.folder, "app")
        policy = PrivacyPolicy(epsilon=1e6, modes=["central"], min_survivors=DEVICES // 2)
        tables = [write_table(tmp_path / f"{each}.csv", rows, each) for each in range(DEVICES)]
        devices = [Device(link, table, table.with_suffix(""), privacy=policy) for table in tables]
        eventually(lambda: [each.step() for each in devices] and host.population().json["devices"]["active"] == DEVICES)
        ask = {"out": tmp_path / "found", "to": host.folder, "population": "app", **keys}
        analysis = thread.submit(edge_sdk.analyze, **ask)
        eventually(lambda: [each.step() for each in devices] and analysis.done(), 300)
        for device in devices:
            device.close()
        found = analysis.result()
        assert edge_sdk.analyze(**ask) == found
        with pytest.raises(edge_sdk.EdgeError, match="an analysis with other settings"):
            edge_sdk.analyze(**ask | {"privacy": {"epsilon": 1e5}})
        assert [job["state"] for job in host.jobs()] == ["finished"] * 3
    assert (found.devices, found.is_emulated) == (DEVICES, False)
    assert_finds_what_is_there(found.statistics, rows)
    ledger = Ledger(**memory_in(tmp_path / "0")["device"]["ledger"])
    assert (ledger.releases, ledger.epsilon(1e-6)) == (3, pytest.approx(found.privacy["epsilon"]))


@pytest.mark.slow
def test_an_interrupted_analysis_is_never_submitted_twice_unasked(tmp_path, monkeypatch):
    def interrupted(*arguments, real=PopulationClient.command, **keys):
        real(*arguments, **keys)
        raise KeyboardInterrupt

    def states_after(error, **keys):
        keys = {"analysis": {"columns": COLUMNS, "devices": 5}} | keys
        with pytest.raises(error):
            edge_sdk.analyze(out=tmp_path / "found", to=host.folder, population="app", **keys)
        return [job["state"] for job in host.jobs()]

    with standing(tmp_path) as host:
        edge_sdk.link(host.folder, "app")
        with monkeypatch.context() as patch:  # The host takes the job, and its answer never arrives.
            patch.setattr(PopulationClient, "command", interrupted)
            assert states_after(KeyboardInterrupt) == ["running"]
        monkeypatch.setattr(HostedFleet, "_await", Mock(side_effect=KeyboardInterrupt))
        assert states_after(KeyboardInterrupt) == ["running"]
        for change in {"name": "other"}, {"privacy": {"epsilon": 2}}, {"analysis": {"columns": COLUMNS, "devices": 4}}:
            assert states_after(edge_sdk.EdgeError, **change) == ["running"]
        assert states_after(KeyboardInterrupt, overwrite=True) == ["cancelled", "running"]
