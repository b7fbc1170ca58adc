"""A real host and devices under kill -9, lost messages and a failing disk: python benchmarks/soak.py [KILLS [SEED]]

A proxy sees every upload and every answer. From those alone the model is worked out again, in plain NumPy, and must
equal the host's. It needs Linux, where another process's files can be limited in size.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import safetensors.numpy

from tests.support.relays import Relay

DEVICES, COHORT, PLACES = 6, 4, 5
FEATURES, CLASSES = 200, 100
JOB = {
    "model": {"build": "torch.nn:Linear", "args": {"in_features": FEATURES, "out_features": CLASSES}},
    "inputs": {"x": {"shape": [FEATURES]}},
    "federation": {"devices_per_round": COHORT, "concurrency": PLACES, "round_timeout": 3600},
}
SUM_BYTES = 8 * (FEATURES + 1) * CLASSES
LOSS = 0.05
"""The share of requests that never arrive, and again of answers."""


class Witness:
    """What passed through the proxy."""

    def __init__(self, relay, chance):
        self._relay, self._chance = relay, chance
        self.bodies, self.accepted, self.counts = defaultdict(set), Counter(), Counter()
        self.answered = threading.Event()

    def __call__(self, request):
        self._relay.requests.clear()
        ticket = request.path.rpartition("/")[2]
        is_whole = len(request.body) == int(request.headers.get("Content-Length", 0))
        if not is_whole or self._chance.random() < LOSS:
            self.counts["lost requests"] += 1
            return None
        if request.kind == "upload":
            self.bodies[ticket].add(request.body)
        reply = self._relay.forward(request)
        if request.kind == "upload" and reply.status == 200:
            answer = json.loads(reply.body)
            assert answer["status"] == "accepted"
            self.accepted[ticket] += not answer["duplicate"]
            self.counts["duplicates"] += answer["duplicate"]
            self.answered.set()
        self.counts["503s"] += reply.status == 503
        if self._chance.random() < LOSS:
            self.counts["lost answers"] += 1
            return None
        return reply


class Process:
    """A command that can be killed and started again. Its log comes by a pipe, which no limit on files can break."""

    def __init__(self, folder, *command):
        self._folder, self.command, self.log = folder, [sys.executable, "-m", *map(str, command)], []
        self.start()

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.running = subprocess.Popen(self.command, cwd=self._folder, **pipes)
        threading.Thread(target=self.log.extend, args=(self.running.stdout,), daemon=True).start()

    def kill(self):
        self.running.kill()
        self.running.wait()

    def check_alive(self):
        assert self.running.poll() is None, "".join(self.log[-20:])

    def check_ends_well(self):
        assert self.running.wait(120) == 0, "".join(self.log[-20:])


def prepare(folder):
    (folder / "job.json").write_text(json.dumps(JOB))
    Process(folder, "edge_sdk", "package", "job.json", "-o", "job.edge", "--engines", "onnx").check_ends_well()
    for number in range(DEVICES):  # Random labels, so that updates stay large however long it trains.
        generator, rows = np.random.default_rng(number), 400 + 100 * number
        x, y = generator.standard_normal((rows, FEATURES), np.float32), generator.integers(CLASSES, size=rows)
        np.savez(folder / f"{number}.npz", x=x, y=y)


def wait_for(condition, processes):
    for _ in range(12_000):
        if condition():
            return
        for process in processes:
            process.check_alive()
        time.sleep(0.01)
    raise TimeoutError("the fleet has stalled")


def torment(host, devices, witness, kills, chance):
    counts = witness.counts
    while counts["host kills"] + counts["device kills"] < kills:
        if chance.random() < 0.9:  # Otherwise it may well be starting up.
            witness.answered.clear()
            wait_for(witness.answered.is_set, [host, *devices])
            if chance.random() < 0.4:
                limit = chance.choice([0, chance.randrange(SUM_BYTES), chance.randrange(4 << 20)])
                resource.prlimit(host.running.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
                time.sleep(chance.uniform(0.1, 0.5))
                resource.prlimit(host.running.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        time.sleep(chance.expovariate(1 / 0.5))
        victim = host if chance.random() < 0.5 else chance.choice(devices)
        victim.check_alive()
        victim.kill()
        victim.start()
        counts["host kills" if victim is host else "device kills"] += 1


def soak(folder, kills, chance):
    serve = ["serve", "job.json", "--bundle", "job.edge", "--out", "run", "--keep-versions", 2]
    with ExitStack() as cleanup:
        host = Process(folder, "edge_sdk", *serve, "--set", "federation.rounds=1000000")
        cleanup.callback(host.kill)
        wait_for((link := folder / "run" / "join.txt").exists, [host])
        relay = cleanup.enter_context(Relay(link.read_text()))
        relay.fault = witness = Witness(relay, random.Random(chance.random()))
        devices = []
        for number in range(DEVICES):
            run = ["run", relay.link, "--data", f"{number}.npz", "--state", f"state{number}"]
            devices.append(Process(folder, "device_runtime.cli", *run))
            cleanup.callback(devices[-1].kill)
        torment(host, devices, witness, kills, chance)

        host.kill()
        host.command[-1] = f"federation.rounds={max(map(version_of, witness.bodies)) + 10}"
        host.start()
        for process in host, *devices:
            process.check_ends_well()
    witness.counts["failed commits"] = sum('"commit failed"' in line for line in host.log)
    return witness


def version_of(ticket):
    return int(ticket.partition(".")[0])


def examples_in(body):
    header = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])
    return json.loads(header["__metadata__"]["report"])["examples"]


def verify(folder, witness):
    """The versions, how far the host's model is from ours, and the least that one update moved it."""
    assert all(len(bodies) == 1 for bodies in witness.bodies.values()), "a device sent two answers to one task"
    assert max(witness.accepted.values()) == 1, "an update was taken for new twice"
    rounds = defaultdict(list)
    for ticket in witness.accepted:
        rounds[version_of(ticket)] += witness.bodies[ticket]
    history = [json.loads(line) for line in (folder / "run" / "history.jsonl").read_text().splitlines()]
    assert [len(rounds[version]) for version in range(len(rounds))] == [COHORT] * len(history)

    with ZipFile(folder / "job.edge") as bundle:
        model, least = safetensors.numpy.load(bundle.read("weights.safetensors")), np.inf
    for version, record in enumerate(history):
        updates = [(examples_in(body), safetensors.numpy.load(body)) for body in rounds[version]]
        total = sum(examples for examples, _ in updates)
        assert (record["updates"], record["examples"]) == (COHORT, total)
        for name, tensor in model.items():
            shares = [update[name].astype(np.float64) * examples / total for examples, update in updates]
            model[name] = (tensor + sum(shares)).astype(np.float32)
            least = min(least, *(np.abs(share).max() for share in shares))
    hosts = safetensors.numpy.load_file(folder / "run" / "model.safetensors")
    error = max(np.abs(hosts[name] - model[name]).max() for name in model)
    assert error < least / 100, f"the host's model is off by {error:.2g}"
    return len(history), error, least


def main(kills=100, seed=0):
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        witness = soak(folder, kills, random.Random(seed))
        versions, error, least = verify(folder, witness)
    print(", ".join(f"{count:,} {what}" for what, count in sorted(witness.counts.items())))
    print(f"{len(witness.accepted):,} updates in {versions:,} versions, each counted once")
    print(f"The model is within {error:.2g} of the proxy's own sum. Any one update moves it by {least:.2g} or more")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
