"""What `admin` shows a person of a host, a population, a job and their devices."""

from collections.abc import Iterator, Sequence
from typing import Any

Facts = dict[str, Any]
Sheet = dict[str, str | list[str]]


def without_link(population: Facts) -> Facts:
    """Return a population's status without its secret, which only `link` and `rotate-link` give."""
    return {key: value for key, value in population.items() if key != "link"}


def host_sheet(populations: Sequence[Facts], jobs: Sequence[Facts]) -> Sheet:
    """Return a block of lines for each population, or the jobs alone if they are `serve`'s."""
    if not populations:
        return {"Jobs": _job_lines(jobs)} if jobs else {"Populations": "none yet; `edge-sdk link` makes one"}
    sheet: Sheet = {}
    for population in populations:
        facts = [f"{title.lower()}: {text}" for title, text in _population_rows(population)]
        own = _job_lines([job for job in jobs if job["population"] == population["name"]])
        sheet[population["name"]] = [*facts, *(own or ["no job yet; `edge-sdk submit` adds one"])]
    return sheet


def population_sheet(population: Facts) -> Sheet:
    return {"Population": population["name"], **dict(_population_rows(population))}


def device_sheet(devices: Sequence[Facts]) -> Sheet:
    def line(device: Facts) -> str:
        updates = f"  updates: {device['updates']:,}" if "updates" in device else ""
        return f"{device['id']}  {device['state']:<7}{updates}".rstrip()

    return {"Devices": [line(device) for device in devices] or "none"}


def job_sheet(job: Facts) -> Sheet:
    return dict(_job_rows(job))


def _job_lines(jobs: Sequence[Facts]) -> list[str]:
    rows = [(job["id"], job["state"], _progress(job), job["name"]) for job in jobs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _progress(job: Facts) -> str:
    """A rollback of a finished job makes a version beyond its rounds."""
    version, rounds = job["version"], job["rounds"]
    return f"{version:,} of {rounds:,}" if version <= rounds else f"{version:,}, past its last round"


def _population_rows(population: Facts) -> Iterator[tuple[str, str]]:
    from host import figures

    def model(promotion: Facts) -> str:
        return f"version {promotion['version']:,} of job {promotion['job']} ({promotion['name']})"

    yield "Devices", ", ".join(f"{count:,} {state}" for state, count in population["devices"].items())
    if floor := population["floor"]:
        limit = "" if floor["epsilon"] is None else f", to a lifetime ε of {floor['epsilon']:g}"
        yield "Floor", f"mode {' or '.join(floor['modes'])}{limit}"
    if terms := population["sign_in"]:
        yield "Sign-in", f"by {terms['issuer']}, for {terms['audience']}"
    yield "Promoted", model(population["promoted"]) if population["promoted"] else "none"
    if trial := population["trial"]:
        yield "On trial", f"{model(trial)}, with {figures.percent(trial['share'])} of the devices"


def _job_rows(job: Facts) -> Iterator[tuple[str, str | list[str]]]:
    from host import figures

    yield "Job", job["name"]
    if job["population"]:
        yield "Id", f"{job['id']}, in the population {job['population']}"
    yield "State", job["state"] + ("" if job["available"] else ", but it cannot write to its disk")
    if job["failure"]:
        yield "Cause", job["failure"]["message"]
    if not job["versions"]:  # Its run cannot be opened, so its figures are unknown.
        return
    if job["hindrance"]:
        yield "Held up", f"for {figures.duration(job['seconds_since_version'])}: {job['hindrance']['reason']}"
    if job["repairs"]:
        yield "Damage", job["repairs"]
    yield "Version", f"{_progress(job)}; kept: {', '.join(map(str, job['versions']))}"
    kinds = "enrolled", "seen", "working", "retired", "revoked", *(["left"] if job["left"] else [])
    yield "Devices", ", ".join(f"{job[key]:,} {key}" for key in kinds)
    if idle := job.get("standing_by"):
        yield "Standing by", ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in idle.items())
    buffered = f"{job['buffered']:,} of {job['devices_per_round']:,}"
    yield "Updates", f"{job['updates']:,} in the model, {buffered} towards the next version"
    settings = ", ".join(f"{key}={job[key]:.10g}" for key in ("devices_per_round", "round_timeout", "lr"))
    yield "Settings", settings + (f"; {' and '.join(job['pending'])} from the next round" if job["pending"] else "")
    if job["metrics"]:
        yield "Test", figures.scores(job["metrics"])
    if scored := job.get("device_metrics"):
        yield "Scores", figures.of_devices(scored)
    if job["epsilon"] is not None:
        yield "Privacy", f"ε = {figures.number(job['epsilon'])}, for the device that has spent the most"
