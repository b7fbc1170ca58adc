/** The browser's half of benchmarks/browser.py, which serves this beside the bundles and ONNX Runtime's WebAssembly. */

import * as ort from "onnxruntime-web/wasm";
import { openBundle } from "../src/bundle/archive.ts";
import { CompiledModel } from "../src/engines/compiled.ts";
import { onnxEngine } from "../src/engines/onnx.ts";
import { runSelfTest, syntheticBatches } from "../src/engines/self-test.ts";
import { stream } from "../src/randomness.ts";

ort.env.wasm.numThreads = 1;

export async function prepare(url: string, signer: string, rows: number, lr: number) {
  const bytes = new Uint8Array(await (await fetch(url)).arrayBuffer());
  const opened = performance.now();
  const model = await CompiledModel.load(await openBundle(bytes, signer), onnxEngine(ort));
  await runSelfTest(model);
  const secondsToStart = (performance.now() - opened) / 1000;
  const training = model.train(model.bundle.startingWeights, lr, stream(0));
  const [batch] = syntheticBatches(model.manifest, { seed: 0, rows: [rows], blank: false });
  if (!batch) throw new TypeError("no batch was made");
  return {
    secondsToStart,
    release: () => model.release(),
    async train(steps: number): Promise<void> {
      for (let step = 0; step < steps; step++) await training.step(batch);
    },
  };
}
