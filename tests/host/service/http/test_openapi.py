"""Requests made up from the OpenAPI document, fitting it and not, never meet a fault of the host's."""

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from device_runtime.protocol.messages import Refusal
from tests.support.service import serving
from tests.support.standing import members, standing

pytestmark = pytest.mark.slow


CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.mark.parametrize("has_tokens", [True, False])
def test_no_request_gets_a_5xx(tmp_path, monkeypatch, has_tokens):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path) as peer:
        credential, ticket = peer.at_work()
        weights = peer.check_in(credential).json["weights"]
        real = {"job": peer.link.id, "ticket": ticket, "sha256": weights["sha256"], "version": 0}
        tokens = {"credential": credential, "link": peer.link.token, "admin": peer.admin_token}
        codes = fuzz_all(peer, real, tokens if has_tokens else {}, of_populations=False)
    if has_tokens:
        never_ok = ("upload", "enrol", "revoke", "fetch_cue", "answer_stage", "fetch_patch")
        assert all("ok" in seen for name, seen in codes.items() if name not in never_ok), codes
        assert "bad_update" in codes["upload"]
        assert "incapable" in codes["enrol"]
    else:
        assert {name for name, seen in codes.items() if "ok" in seen} == {
            "health",
            "metrics",
            "how_to_join",
            "dashboard",
        }


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.extended
def test_no_request_of_a_population_gets_a_5xx(tmp_path, monkeypatch, has_tokens):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with standing(tmp_path) as host:
        member, other = members(host, link := host.found(), 2)
        promoted = host.job(job := host.submit(), "promote", {"version": 0}).json["promoted"]
        real = {"job": job, "population": link.id, "name": "app", "device": other.id} | promoted["weights"]
        tokens = {"credential": member.credential, "link": link.token, "admin": host.admin_token}
        codes = fuzz_all(host, real, tokens if has_tokens else {}, of_populations=True)
    succeeded = {name for name, seen in codes.items() if "ok" in seen}
    assert succeeded >= codes.keys() - {"submit", "rotate_key", "promote"} if has_tokens else not succeeded, codes


def fuzz_all(peer, real, tokens, *, of_populations):
    schema = schemathesis.openapi.from_url(f"{peer.link.base}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    operations = [
        each for each in operations if ("population" in each.path or "promote" in each.path) == of_populations
    ]
    # These would shut the others out, and soon after `cancel` the service exits.
    operations.sort(key=lambda each: (each.path.endswith("cancel"), each.path.endswith(("leave", "rotate-link"))))
    assert len(operations) >= 15
    return {
        raw["operationId"]: fuzz(operation, real, tokens.get(next(iter(raw.get("security", [[None]])[0]))))
        for operation in operations
        for raw in [operation.definition.raw]
    }


def fuzz(operation, real, token):
    """The outcomes that were seen. Made-up ids alone would get no further than the first check."""
    seen = set()
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @settings(max_examples=20 if token else 10)
    @given(cases, st.sampled_from([real, {"job": real["job"]}, {}]))
    def check(case, known):
        case.path_parameters = {name: known.get(name, value) for name, value in (case.path_parameters or {}).items()}
        response = case.call(headers={"Authorization": f"Bearer {token}"} if token else None)
        case.validate_response(response, checks=CHECKS)
        seen.add("ok" if response.status_code < 400 else Refusal.model_validate_json(response.content).code)

    check()
    return seen
