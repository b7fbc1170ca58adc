"""One SGD step in Chromium and on native ONNX Runtime, in one run: python benchmarks/browser.py [MODEL ...]

Both run the same bundle on the same batch, on one thread, and take turns. It needs `chromium` on the PATH, and
`npm ci` in clients/web.

A step's figure is its thread's processor time, as the median of five turns. Start-up is the wall time to verify the
bundle, load both programs and pass the self-test, without fetching or compiling the runtime. The browser is slower
mostly because WebAssembly's vectors hold 4 floats where AVX-512's hold 16, and have no fused multiply and add.
"""

import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import models
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.onnx import RUNTIME
from device_runtime.engines.self_test import Stream, synthetic_batch
from device_runtime.specs import Feature
from host.packager import BundleSpec, package
from tests.support.browsers import chromium

BATCH, LR = 20, 1e-4
TURNS, SECONDS_A_TURN, SECONDS_TO_WARM_UP = 5, 0.1, 0.2
WEB = Path(__file__).parents[1] / "clients/web"
SITE = "http://localhost"  # Playwright answers for it from a folder; nothing listens there.


def open_site(browser, folder):
    esbuild = [shutil.which("esbuild", path=WEB / "node_modules/.bin"), "--bundle", "--format=esm", "--log-level=error"]
    subprocess.run([*esbuild, WEB / "benchmarks/step.ts", f"--outdir={folder}"], check=True)
    shutil.copy(WEB / "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm", folder)
    (folder / "index.html").write_text("<!doctype html>")
    page = browser.new_page()
    page.route(f"{SITE}/*", lambda route: route.fulfill(path=folder / route.request.url.rpartition("/")[2]))
    page.goto(f"{SITE}/index.html")
    return page


def build(name, folder):
    torch.manual_seed(0)
    config = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": BATCH}}]}
    blueprint = BundleSpec(getattr(models, name)(), config, {"x": Feature(shape=models.SHAPES[name])})
    return package(blueprint, folder / f"{name}.edge", ("onnx",), Ed25519PrivateKey.generate())


def step_times(train, clock):
    """Yield a step's time in each of endless turns, after a warm-up that finds how many steps make a turn."""
    began, steps = clock(), 0
    while (elapsed := clock() - began) < SECONDS_TO_WARM_UP:
        train(steps + 1)
        steps += steps + 1
    steps = math.ceil(steps * SECONDS_A_TURN / elapsed)
    while True:
        began = clock()
        train(steps)
        yield (clock() - began) / steps


def measure(page, bundle):
    """Seconds for a native step, for a step in the browser, and for the browser to verify, load and self-test."""
    prepare = "async (args) => (await import('/step.js')).prepare(...args)"
    web = page.evaluate_handle(prepare, [bundle.path.name, bundle.signer, BATCH, LR])
    training = CompiledModel(bundle).train(bundle.starting_weights, LR, Stream(0))
    batch = synthetic_batch(bundle.manifest, Stream(0), BATCH)
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def page_time():
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

    def train(steps):
        for _ in range(steps):
            training.step(batch)

    native = step_times(train, time.thread_time)
    browser = step_times(lambda steps: web.evaluate("(web, steps) => web.train(steps)", steps), page_time)
    turns = list(islice(zip(native, browser, strict=True), TURNS))
    web.evaluate("(web) => web.release()")
    return *map(statistics.median, zip(*turns, strict=True)), web.evaluate("(web) => web.secondsToStart")


def main(names):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chromium() as browser:
        page = open_site(browser, Path(folder))
        measure(page, build("cifar", Path(folder)))  # The first model would pay for fetching and compiling the runtime.
        print(f"Milliseconds a step, batch {BATCH}, one thread: {RUNTIME}, and Chromium {browser.version}.\n")
        print("| Model | Native | Chromium | Times as long | Start-up |\n|" + "---|" * 5)
        ratios = []
        for name in names:
            native, web, start = measure(page, build(name, Path(folder)))
            cells = f"{1e3 * native:.3g} | {1e3 * web:.3g} | {web / native:.1f} | {1e3 * start:,.0f}"
            print(f"| `{name}` | {cells} |", flush=True)
            ratios.append(web / native)
        print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    main(sys.argv[1:] or models.SHAPES)
