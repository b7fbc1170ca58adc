"""The `edge-device` command."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from device_runtime.console import INTERRUPTED, AsJson, answer, narrating, new_program, run_program, tell, working
from device_runtime.errors import EdgeError
from device_runtime.files import read_text, replacing

if TYPE_CHECKING:
    from device_runtime.client.device import Summary
    from device_runtime.client.member import SignInToken

_ENDINGS = {
    "finished": "the job is over",
    "retired": "retired, since its privacy terms allow no more tasks",
    "aborted": "interrupted",
}

SIGN_IN_VARIABLE = "EDGE_DEVICE_SIGN_IN_TOKEN"

SignInFile = Annotated[
    Path | None,
    typer.Option(
        "--sign-in-token-file",
        metavar="FILE",
        help=f"The user's JWT, for a population that asks for one. By default it is in {SIGN_IN_VARIABLE}.",
    ),
]

app = new_program("Train on this device's examples, and send a job's host the updates.")


@app.command()
def run(
    link: Annotated[
        str,
        typer.Argument(
            metavar="LINK", help="The host's join.txt. The link itself will do, but it is secret, and shows in ps."
        ),
    ],
    data: Annotated[Path, typer.Option(metavar="FILE", help="This device's examples: an npz, a table or a store.")],
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="Its credential, privacy ledger and cache. Keep it from job to job.")
    ],
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The least privacy to accept, as JSON. It holds until it is replaced."),
    ] = None,
    lift_policy: Annotated[
        bool, typer.Option("--lift-policy", help="Forget the stored policy, and accept any job's terms.")
    ] = False,
    attribute: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A fact for a job's eligibility, which stays here. Repeat it for more."),
    ] = None,
    sign_in_file: SignInFile = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="How many threads to train with. By default the job's number.")
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory for a job, as in 400MB. By default what is free.")
    ] = None,
    max_disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The disk for a job, as in 1GB. By default what is free.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Take part in a job until it is over, or in a population's jobs until stopped."""
    with working(), narrating("device_runtime.client"):
        from device_runtime.client.device import Device
        from device_runtime.interrupts import stop_requests
        from device_runtime.privacy.policy import ANY_TERMS, PrivacyPolicy

        if policy and lift_policy:
            raise EdgeError("--policy replaces the stored policy, and --lift-policy forgets it; give one of the two")
        privacy = PrivacyPolicy.load(policy) if policy else ANY_TERMS if lift_policy else None
        attributes, token = _attributes(attribute or []), _sign_in_token(sign_in_file)
        device = Device(
            link,
            data,
            state,
            privacy=privacy,
            attributes=attributes,
            sign_in_token=token,
            threads=threads,
            max_memory=max_memory,
            max_disk=max_disk,
        )
        with stop_requests(device.abort):
            summary = device.run()
    facts = asdict(summary)
    if summary.privacy and summary.unprotected:
        facts["privacy"]["epsilon"] = None  # JSON has no infinity.
    answer(facts, dict(_sheet(summary)), as_json=as_json)
    if summary.stopped == "aborted":
        tell("Nothing is lost. To carry on, run the same command again.")
        raise typer.Exit(INTERRUPTED)


@app.command()
def model(
    link: Annotated[str, typer.Argument(metavar="LINK", help="A file that holds a population's link, or the link.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="The device's state folder. A `run` may be using it.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE.onnx", help="Where to write the model.")],
    sign_in_file: SignInFile = None,
    as_json: AsJson = False,
) -> None:
    """Write the model that is promoted to this device, verified. If the host is away, it is the one that was kept."""
    with working():
        from device_runtime.client.device import Device

        if out.suffix.lower() != ".onnx":
            raise EdgeError(f"the model is an ONNX file, so --out should end in .onnx, which {out} does not")
        promoted = Device(link, None, state, sign_in_token=_sign_in_token(sign_in_file)).promoted_model()
        if promoted is None:
            raise EdgeError(
                "no model is promoted to this device; its operator can publish one with "
                "`edge-sdk admin HOST promote VERSION --job ID`"
            )
        with replacing(out) as copy, promoted.path.open("rb") as source:
            shutil.copyfileobj(source, copy)
    sheet = {"Model": f"{promoted.name}, version {promoted.version} of job {promoted.job}", "Wrote": str(out)}
    answer(asdict(promoted) | {"path": str(out)}, sheet, as_json=as_json)


@app.command()
def leave(
    link: Annotated[str, typer.Argument(metavar="LINK", help="A file that holds the link, or the link itself.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="The device's state folder.")],
    as_json: AsJson = False,
) -> None:
    """Leave a job or a population, and erase all of it but the privacy spent."""
    with working():
        from device_runtime.client.device import Device

        departure = Device(link, None, state).leave()
    unheard = "could not be told, so it waits out any task that this device had"
    kept = "the privacy ledger" + ", and the id, so that it cannot come back as a new device" * departure.keeps_id
    sheet = {"Host": "knows that this device has left" if departure.is_heard else unheard, "Kept": kept}
    answer(departure._asdict(), sheet, as_json=as_json)


def _sign_in_token(file: Path | None) -> SignInToken:
    """A file is read only when the device has to enrol, so the app may keep it fresh, or delete it afterwards."""
    if file:
        return lambda: read_text(file, 1, EdgeError).strip()
    return os.environ.get(SIGN_IN_VARIABLE, "").strip() or None


def _attributes(pairs: list[str]) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise EdgeError(f"--attribute {pair!r:.60} has no value; write KEY=VALUE, as in locale=en-GB")
        if name in attributes:
            raise EdgeError(f"--attribute gives {name!r:.60} twice; keep one")
        attributes[name] = value
    return attributes


def _sheet(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield the headings and lines in which a person is told of a run."""
    ending = "the job has failed, and its operator has the cause" if summary.job_failed else _ENDINGS[summary.stopped]
    yield "Device", f"{summary.device or 'not enrolled'}: {ending}"
    yield "Updates", f"{summary.updates:,} accepted, {summary.failed:,} failed, {summary.late:,} too late"
    if summary.why_idle:
        yield "Not training", summary.why_idle
    if summary.last_failure:
        yield "Last task", f"failed: {summary.last_failure}"
    yield "Traffic", f"{summary.bytes_down:,} bytes down, {summary.bytes_up:,} up"
    if count := summary.unprotected:
        yield "Privacy", f"no bound: this state folder has made {count:,} answer{'s' * (count > 1)} with no ε"
    elif summary.privacy:
        spent = f"ε = {summary.privacy['epsilon']:.3g} spent in all, at δ = {summary.privacy['delta']:g}"
        yield "Privacy", f"{spent}, {summary.privacy_scope}"


def main() -> None:
    run_program(app, "edge-device", logs=("stdout", "stderr"))


if __name__ == "__main__":
    main()
