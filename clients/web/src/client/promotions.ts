/** A population's promoted model: fetching it, keeping it for use offline, and predicting with it. */

import { type InferenceGraph, MAX_MODEL_BYTES, openInferenceGraph } from "../bundle/inference-graph.ts";
import { shapeFor } from "../bundle/manifest.ts";
import { fitted } from "../engines/compiled.ts";
import type { Engine, InferenceSession } from "../engines/interface.ts";
import { BundleError, DataError, reasonOf } from "../errors.ts";
import type { BlobRef } from "../protocol/messages.ts";
import type { Promotion } from "../protocol/population.ts";
import { stream } from "../randomness.ts";
import { sizeOf, type Tensor, type Tensors, tensorOf } from "../tensors.ts";
import { Downloader } from "./downloader.ts";
import type { StepContext } from "./runtime.ts";
import type { ClientState } from "./state.ts";

/** A version of a job's model that the operator has published. Only `job`, `version` and the weights are unsigned. */
interface KeptModel extends Pick<InferenceGraph, "name" | "inputs" | "output" | "classes" | "encodings"> {
  readonly job: string;
  readonly version: number;
  /** The ONNX model, with its preprocessing and its weights, as `InferenceSession.create` takes it. */
  readonly onnx: Uint8Array<ArrayBuffer>;
}

export interface PromotedModel extends KeptModel {
  /** Whether the host has just confirmed it. If not, this is the one that the device had kept. */
  readonly isCurrent: boolean;
}

export class Promotions {
  readonly #engine: Engine;
  readonly #downloader = new Downloader();
  /** The files of a model that is on its way, which outlast a broken connection. */
  #fetched = new Map<string, Uint8Array>();
  #kept: { readonly key: string; readonly model: KeptModel } | undefined;
  #refused: { readonly key: string; readonly error: BundleError } | undefined;
  #loaded: { readonly model: KeptModel; readonly session: InferenceSession } | undefined;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  /** Make the stored model the `offered` one. If that fails its checks, keep the old one and return the reason. */
  async adopt(offered: Promotion | null | undefined, context: StepContext): Promise<BundleError | undefined> {
    const { state, emit } = context;
    const { population } = state;
    if (!offered) {
      if (population.promoted) await state.save({ population: { ...population, promoted: undefined }, detached: [] });
      return undefined;
    }
    const key = keyOf(offered, state);
    if (this.#refused?.key === key) return this.#refused.error;
    if (population.promoted && keyOf(population.promoted, state) === key && (await this.#read(state))) return undefined;
    try {
      const model = await assemble(offered, state, (blob) => this.#fetch(blob, context));
      const [hashes, detached] = [hashesOf(offered), Object.fromEntries(this.#fetched)];
      for (const hash of Object.keys(detached)) if (!hashes.includes(hash)) delete detached[hash];
      await state.save({ population: { ...population, promoted: offered }, detached: hashes }, { detached });
      this.#kept = { key, model };
      emit({ type: "promoted", job: model.job, name: model.name, version: model.version });
    } catch (error) {
      if (!(error instanceof BundleError)) throw error;
      this.#refused = { key, error };
      emit({ type: "distrusted", what: "model", reason: error.message });
    }
    this.#fetched = new Map();
    return this.#refused?.key === key ? this.#refused.error : undefined;
  }

  /** Return the stored model. A reader takes no lock, so it looks again if the model was replaced as it read. */
  async kept(open: () => Promise<ClientState>): Promise<KeptModel | undefined> {
    return (await this.#read(await open())) ?? this.#read(await open());
  }

  /** Run the model. Any `random` input that `features` lacks gets the same draws every time. */
  predict(model: KeptModel, features: Tensors): Promise<Tensor> {
    return this.#queued(async () => {
      const rows = [...features.values()][0]?.shape[0] ?? 0;
      if (!rows) throw new DataError("There are no rows to predict for. Give one or more.");
      const draws = stream(0);
      const inputs = model.inputs.map((slot) => {
        const shape = shapeFor(slot, rows);
        if (slot.role === "random" && !features.has(slot.name)) return tensorOf("float32", shape, draws(sizeOf(shape)));
        return fitted(features.get(slot.name), slot, rows);
      });
      const session = await this.#sessionOf(model);
      const [prediction] = await session.run(inputs).catch((cause) => {
        throw new DataError(`The promoted model cannot predict for these rows (${reasonOf(cause)}).`, { cause });
      });
      return prediction as Tensor;
    });
  }

  close(): Promise<void> {
    this.#kept = undefined;
    return this.#queued(() => this.#release());
  }

  async #read(state: ClientState): Promise<KeptModel | undefined> {
    const { promoted } = state.population;
    if (!promoted) return undefined;
    const key = keyOf(promoted, state);
    if (this.#kept?.key === key) return this.#kept.model;
    try {
      const model = await assemble(promoted, state, async ({ sha256 }) => (await state.readDetached(sha256)) ?? LOST);
      this.#kept = { key, model };
      return model;
    } catch (error) {
      if (error instanceof BundleError) return undefined; // A file is damaged, or its signing key no longer counts.
      throw error;
    }
  }

  async #fetch(blob: BlobRef, context: StepContext): Promise<Uint8Array> {
    const held = this.#fetched.get(blob.sha256) ?? (await context.state.readDetached(blob.sha256));
    if (held) return held;
    const bytes = await this.#downloader.fetch(context, "model", blob, MAX_MODEL_BYTES);
    this.#fetched.set(blob.sha256, bytes);
    return bytes;
  }

  async #sessionOf(model: KeptModel): Promise<InferenceSession> {
    if (this.#loaded?.model === model) return this.#loaded.session;
    await this.#release();
    const session = await this.#engine.load(model.onnx).catch((cause) => {
      throw new BundleError(`${this.#engine.runtime} cannot load the promoted model (${reasonOf(cause)}).`, { cause });
    });
    this.#loaded = { model, session };
    return session;
  }

  async #release(): Promise<void> {
    const loaded = this.#loaded;
    this.#loaded = undefined;
    await loaded?.session.release();
  }

  /** Do `work` after all that came before it, so that no session is released while it runs. */
  #queued<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }
}

/** What stands for a file that the storage has lost. It passes no check. */
const LOST = new Uint8Array();

const hashesOf = ({ graph, weights, frozen }: Promotion): string[] => [graph.sha256, weights.sha256, frozen.sha256];

/** Identify a model, and the keys that it is verified against. */
const keyOf = (promotion: Promotion, { population }: ClientState): string =>
  JSON.stringify([promotion.job, promotion.version, hashesOf(promotion), population.keys.successions.length]);

/** Verify the graph, and only then read the files that fill it. */
async function assemble(promotion: Promotion, state: ClientState, read: (blob: BlobRef) => Promise<Uint8Array>) {
  const graph = await openInferenceGraph(await read(promotion.graph), await state.signers());
  const onnx = await graph.model(await read(promotion.weights), await read(promotion.frozen));
  const [{ job, version }, { name, inputs, output, classes, encodings }] = [promotion, graph];
  return { job, name, version, inputs, output, classes, encodings, onnx };
}
