/** The device itself, off the page's thread, so that the page stays responsive while it trains. */

import { expose } from "comlink";
import * as ort from "onnxruntime-web/wasm";
import type { Manifest } from "../../src/bundle/manifest.ts";
import { Device, type DeviceOptions } from "../../src/client/device.ts";
import { joinedJobs } from "../../src/client/state.ts";
import type { Departure, JobInfo, Listener, PopulationInfo, Progress, Summary } from "../../src/client/status.ts";
import type { Fetch } from "../../src/client/transport.ts";
import { type DataFile, type ExampleArrays, fitExamples, readExamples } from "../../src/data/examples.ts";
import { onnxEngine } from "../../src/engines/onnx.ts";
import { EdgeError } from "../../src/errors.ts";
import { cookieBackup, indexedDbStorage } from "../../src/platforms/browser.ts";
import { parseLink } from "../../src/protocol/link.ts";
import { type Batch, rowsOf, type Tensor, type Tensors } from "../../src/tensors.ts";
import { covers } from "./consent.ts";
import { browserAttributes } from "./eligibility.ts";
import type { PageEvent } from "./status.ts";
import { LOST } from "./words.ts";
import "./errors.ts";

/** A file as its owner chose it, or arrays by name. */
export type Examples = { readonly file: DataFile } | { readonly arrays: ExampleArrays };

ort.env.logLevel = "fatal"; // Its errors are thrown too, and shown on the page.

/** A request is slow after so long, and after as long again as its body would take at this rate, in bytes a second. */
const SLOW_SECONDS = 5;
const MODEST_RATE = 32_768;

type PageListener = (event: PageEvent) => void;

const storage = indexedDbStorage("edge-sdk");
const engine = onnxEngine(ort);

export class DeviceWorker {
  #device?: Device;
  #manifest?: Manifest;
  /** The job whose terms the visitor has agreed to. */
  #agreed?: JobInfo;
  #examples: Batch | undefined;
  #work?: AbortController;

  async join(link: string, onEvent: PageListener): Promise<JobInfo> {
    const signal = this.#begin();
    const device = await this.#newDevice(link, onEvent, signal);
    const job = await device.prepare(signal).catch(async (error) => {
      await device.close();
      throw error;
    });
    this.#device = device;
    return job;
  }

  /** Join a population, or look again at its jobs. */
  async survey(link: string, onEvent: PageListener): Promise<PopulationInfo> {
    const signal = this.#begin();
    const agreesTo = (job: JobInfo) => covers(present(this.#agreed), job);
    this.#device ??= await this.#newDevice(link, onEvent, signal, { agreesTo, keepsModel: false });
    return this.#device.join(signal);
  }

  /** Read examples for this job from now on. Any that were read for another are dropped. */
  readFor(manifest: Manifest): void {
    this.#manifest = manifest;
    this.#examples = undefined;
  }

  /** Train on these examples from the next task on, and return their number. */
  setExamples(examples: Examples | null): number {
    if (!examples) {
      this.#examples = undefined;
      return 0;
    }
    const manifest = present(this.#manifest);
    this.#examples =
      "file" in examples ? readExamples(examples.file, manifest) : fitExamples(examples.arrays, manifest);
    return rowsOf(this.#examples);
  }

  /** Find the first feature with a value of this size or more, and name its column where it has one. */
  findLarge(least: number): { name: string; value: number } | undefined {
    for (const [name, { dtype, data }] of present(this.#examples).features) {
      const at = dtype === "float32" ? data.findIndex((value) => Math.abs(value) >= least) : -1;
      const columns = present(this.#manifest).features[name]?.columns;
      if (at >= 0) return { name: columns?.[at % columns.length] ?? name, value: Number(data[at]) };
    }
    return undefined;
  }

  forget(): Promise<void> {
    return present(this.#device).forget();
  }

  /** Train. In a population, the device takes only the jobs that the `agreed` one covers. */
  run(agreed: JobInfo): Promise<Summary> {
    this.#agreed = agreed;
    return present(this.#device).run(this.#begin());
  }

  /** End the `join` or the `run` that is under way. */
  stop(): void {
    this.#work?.abort();
  }

  /** Leave a job or a population. This needs neither the host nor ONNX Runtime, so it works where joining failed. */
  leave(link: string): Promise<Departure> {
    return new Device({ link, storage, engine }).leave();
  }

  /** Make a link like `link` for each job of which the storage holds something. Such a link serves only to leave. */
  async joinedLinks(link: string): Promise<string[]> {
    const { base, token } = parseLink(link);
    return (await joinedJobs(storage)).map(({ id, signer }) => `${base}/join/${id}#${token}.${signer}`);
  }

  predict(features: Tensors): Promise<Tensor> {
    return present(this.#device).predict(features);
  }

  progress(): Promise<Progress> {
    return present(this.#device).progress();
  }

  async #newDevice(link: string, onEvent: PageListener, signal: AbortSignal, options?: Partial<DeviceOptions>) {
    ort.env.wasm.wasmBinary ??= await fetchRuntime(signal);
    return new Device({
      link,
      storage,
      engine,
      backup: cookieBackup(new URL("../ledger/backup", import.meta.url).href),
      data: () => present(this.#examples),
      attributes: browserAttributes,
      fetch: withSlowNotice(onEvent),
      onEvent: throttled(onEvent),
      ...options,
    });
  }

  #begin(): AbortSignal {
    this.#work = new AbortController();
    return this.#work.signal;
  }
}

/** Fetch ONNX Runtime's WebAssembly. It could do so itself, but after one failure it would never try again. */
async function fetchRuntime(signal: AbortSignal): Promise<ArrayBuffer> {
  try {
    const response = await fetch(new URL("ort-wasm-simd-threaded.wasm", import.meta.url), { signal });
    if (response.ok) return await response.arrayBuffer();
    throw new Error(`status ${response.status}`);
  } catch (cause) {
    throw new EdgeError(LOST, { cause });
  }
}

/** Wrap `fetch` to report a slow request, since the device itself waits a minute for a hung host. */
function withSlowNotice(listener: PageListener): Fetch {
  return (url, request) => {
    const seconds = SLOW_SECONDS + (request.body?.length ?? 0) / MODEST_RATE;
    const timer = setTimeout(() => listener({ type: "slow" }), 1000 * seconds);
    return fetch(url, request).finally(() => clearTimeout(timer));
  };
}

/** Pass on progress once for each percent, since a small model's step is cheaper than a message about it. */
function throttled(listener: Listener): Listener {
  let last = "";
  return (event) => {
    const mark = "done" in event ? `${event.type} ${Math.floor((100 * event.done) / event.total)}` : "";
    if (!mark || mark !== last) listener(event);
    last = mark;
  };
}

function present<T>(value: T | undefined): T {
  if (value === undefined) throw new Error("the page asked for work before it was ready");
  return value;
}

// ONNX Runtime starts each of its further threads from this same script, under this name.
if (!self.name.startsWith("em-pthread")) {
  expose(new DeviceWorker());
  postMessage("ready");
}
