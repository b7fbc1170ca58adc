"""A device's abilities: the privacy modes and other parts of a job that it knows how to obey.

Abilities are not component types, but an enrolment carries both in `component_types`, which only this file fills and
reads. A field of their own is not possible, since a released host refuses any that it does not know. It would ignore a
header, but it would still look for them in the list, and turn away a device that had left them out. Released devices
send only the list too, so both sides would have to keep it beside the header.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, get_args

from device_runtime.bundle.manifest import TALLY, Manifest
from device_runtime.compression import Upload
from device_runtime.privacy.modes import MODES
from device_runtime.protocol.messages import Enrolment


class Ability(NamedTuple):
    description: str
    """What a refusal calls the part of the job that needs the ability."""
    is_needed_by: Callable[[Manifest], object]


def _privacy_mode(mode: str) -> Ability:
    return Ability(mode, lambda manifest: manifest.privacy and manifest.privacy.mode == mode)


def _encoding(key: str, kind: str) -> Ability:
    return Ability(f"compression.{key} {kind}", lambda manifest: getattr(manifest.compression, key, None) == kind)


PRIVACY_ABILITIES = {
    **{f"Privacy.{mode}": _privacy_mode(mode) for mode, kind in MODES.items() if kind.is_noised},
    "Privacy.secure_aggregation": Ability(
        "secure_aggregation", lambda manifest: manifest.privacy and manifest.privacy.secure_aggregation
    ),
}

OTHER_ABILITIES = {
    **{f"Upload.{kind}": _encoding("upload", kind) for kind in get_args(Upload)},
    "Download.float16": _encoding("download", "float16"),
    "Evaluation.holdout": Ability("evaluation.devices or holdout", lambda manifest: manifest.holdout is not None),
    "Secure.exact_buffers": Ability("buffers in a secure sum", lambda manifest: manifest.exact_buffers),
    "Evaluation.by_content": Ability("a holdout by content", lambda manifest: manifest.holdout_by == "content"),
    "Evaluation.private": Ability("private evaluation", lambda manifest: manifest.private_scores),
    "Evaluation.by_time": Ability("a holdout by time", lambda manifest: manifest.holdout_by == "time"),
    "Data.columns": Ability("data.columns", lambda manifest: manifest.encodings),
    "Job.eligibility": Ability("eligibility", lambda manifest: manifest.eligibility),
    "Model.local": Ability("model.local", lambda manifest: any(spec.local for spec in manifest.weights)),
}


def enrolment_of(credential: str, engine: str, component_types: Iterable[str]) -> Enrolment:
    """Return the enrolment of a device that has these component types, and every ability of this release."""
    listed = (*component_types, *PRIVACY_ABILITIES, *OTHER_ABILITIES)
    return Enrolment(credential=credential, engines=(engine,), component_types=listed)


def why_incapable(enrolment: Enrolment, manifest: Manifest) -> str | None:
    """Return what the enrolling device lacks for this job and how to mend that, or None if it can take part."""
    listed = set(enrolment.component_types)

    def lacking(abilities: Mapping[str, Ability]) -> str:
        unlisted = (ability for name, ability in abilities.items() if name not in listed)
        return " and ".join(ability.description for ability in unlisted if ability.is_needed_by(manifest))

    if not set(enrolment.engines) & set(manifest.engines):
        return f"this job needs the engine {' or '.join(manifest.engines)}; install one"
    if manifest.is_analysis and TALLY not in listed:
        return "this job is an analysis, which this device cannot do; join with the latest edge-device"
    if types := sorted(set(manifest.component_types) - listed):
        return f"this job needs {', '.join(types)}, which this device lacks; give it the plugin"
    if modes := lacking(PRIVACY_ABILITIES):
        return f"this job's privacy needs {modes}, which this device cannot do; join with the latest edge-device"
    if parts := lacking(OTHER_ABILITIES):
        return f"this job has {parts}, which this device cannot do; join with the latest edge-device"
    return None
