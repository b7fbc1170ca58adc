/** The engine for stock ONNX Runtime, on the processor. */

import { strFromU8 } from "fflate";
import type { Part } from "../safetensors.ts";
import { ARRAYS, type Shape } from "../tensors.ts";
import type { Engine, Output } from "./interface.ts";
import { disableTelemetry, fitMemory } from "./onnx-defaults.ts";

/** The part of `onnxruntime-web`, `onnxruntime-node` or `onnxruntime-react-native` that the engine uses. */
interface OnnxRuntime {
  readonly env: {
    readonly versions: { readonly common: string; readonly web?: string; readonly node?: string };
    readonly wasm?: { numThreads?: number };
  };
  readonly Tensor: new (type: Part["dtype"], data: Part["data"], dims: Shape) => OnnxTensor;
  readonly InferenceSession: {
    create(program: Uint8Array, options: SessionOptions): Promise<OnnxSession>;
    create(path: string, options: SessionOptions): Promise<OnnxSession>;
  };
}

interface OnnxTensor {
  readonly type: string;
  readonly dims: Shape;
  readonly data: unknown;
}

interface OnnxSession {
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  run(inputs: Record<string, unknown>): Promise<Record<string, OnnxTensor>>;
  release(): Promise<void>;
}

type SessionOptions = ReturnType<typeof sessionOptions>;

const sessionOptions = (threads: number, isStage: boolean) => ({
  intraOpNumThreads: threads,
  ...(isStage && { enableCpuMemArena: false, enableMemPattern: false }),
  logSeverityLevel: 4 as const, // Faults reach the caller as exceptions.
  extra: { session: { intra_op: { allow_spinning: "0" } } }, // Idle threads would drain a battery.
});

/** The key by which an ONNX tensor names a file for the runtime to read, after the last byte of its length. */
const FILE_KEYS = ["\x00location", "\x08location"];

interface OnnxOptions {
  /**
   * Write `program` to a temporary file, and remove that once `load(path)` has settled. React Native's runtime obeys
   * session options only for a file, and otherwise chooses its own number of threads.
   */
  readonly withFile?: <T>(program: Uint8Array, load: (path: string) => Promise<T>) => Promise<T>;
}

export function onnxEngine(ort: OnnxRuntime, { withFile }: OnnxOptions = {}): Engine {
  // The builds have different kernels, so a self-test passed on one says nothing of another.
  const { common, ...builds } = ort.env.versions;
  if (builds.node) disableTelemetry();
  if (builds.web) fitMemory();
  // React Native's runtime reads an array's whole buffer, wherever in it the array lies.
  const readable = "react-native" in builds ? unshared : <View>(view: View) => view;
  return {
    name: "onnx",
    runtime: `ONNX Runtime ${common} (${Object.keys(builds).join(", ")})`,
    async load(program, { threads: wanted = 1, isStage = false } = {}) {
      const text = strFromU8(program, true);
      if (FILE_KEYS.some((key) => text.includes(key))) throw new Error("it would read a file of this device's");
      const threads = Math.min(wanted, globalThis.navigator?.hardwareConcurrency ?? wanted);
      // The web build makes its one pool with its first session. A page can share memory only if it is isolated.
      if (builds.web && ort.env.wasm)
        ort.env.wasm.numThreads ??= globalThis.crossOriginIsolated === false ? 1 : threads;
      const options = sessionOptions(threads, isStage);
      const session = await (withFile
        ? withFile(program, (path) => ort.InferenceSession.create(path, options))
        : ort.InferenceSession.create(readable(program), options));
      return {
        async run(inputs) {
          const feeds = inputs.map(({ dtype, data, shape }, at) => [
            session.inputNames[at],
            new ort.Tensor(dtype, readable(data), shape),
          ]);
          const outputs = await session.run(Object.fromEntries(feeds));
          return session.outputNames.map((name) => fromOnnx(outputs[name]));
        },
        release: () => session.release(),
      };
    },
  };
}

/** Return an array that has its buffer to itself. */
function unshared<View extends Part["data"]>(view: View): View {
  if (view.byteLength === view.buffer.byteLength) return view;
  return new (view.constructor as new (source: View) => View)(view);
}

function fromOnnx(output: OnnxTensor | undefined): Output {
  if (!output || !(output.type in ARRAYS || output.type === "float64")) {
    throw new TypeError(`a program gave an output of type ${output?.type}`);
  }
  return { dtype: output.type, shape: output.dims, data: output.data } as Output;
}
