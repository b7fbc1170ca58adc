/** What a device needs to answer a job's tasks: the bundle, verified and loaded, and the latest weights. */

import { type Bundle, openBundle, WEIGHTS } from "../bundle/archive.ts";
import type { Manifest } from "../bundle/manifest.ts";
import { registry } from "../components/index.ts";
import { Codec } from "../compression.ts";
import { CompiledModel } from "../engines/compiled.ts";
import type { Engine } from "../engines/interface.ts";
import { runSelfTest } from "../engines/self-test.ts";
import { BundleError, ConfigError, reasonOf } from "../errors.ts";
import { sha256 } from "../files.ts";
import { Pipeline, type PipelineOptions } from "../pipeline/runner.ts";
import { ABILITIES } from "../protocol/abilities.ts";
import type { BlobRef, Enrolment, EnrolmentResponse, Task } from "../protocol/messages.ts";
import { patched } from "../protocol/patch.ts";
import { decode, decodeParts } from "../safetensors.ts";
import { sizeOf, type Tensors } from "../tensors.ts";
import type { Backup } from "./backup.ts";
import { Downloader } from "./downloader.ts";
import type { HostClient } from "./host.ts";
import { type Allowance, requireRoom, total, usableMemory, workingBytes } from "./room.ts";
import { type ClientState, floorsOf } from "./state.ts";
import type { Listener } from "./status.ts";

const MAX_BUNDLE_BYTES = 4 * 2 ** 30;
const ROOM_FOR_METADATA = 2 ** 20;
const ROOM_FOR_HEADER = 16 * 2 ** 20;
const MOST_BYTES_PER_VALUE = 8;

/** What an app brings to a job: an engine, and any components and filters of its own. */
export interface RuntimeOptions extends Omit<PipelineOptions, "privacy" | "floors">, Allowance {
  readonly engine: Engine;
  /** How many threads to train with, up to the cores. By default the job says. */
  readonly threads?: number;
}

/** What a step works with. It is valid only while the storage is locked. */
export interface StepContext {
  readonly state: ClientState;
  readonly host: HostClient;
  readonly signal: AbortSignal;
  readonly backup: Backup | undefined;
  readonly emit: Listener;
}

export interface LoadedJob {
  readonly model: CompiledModel;
  readonly pipeline: Pipeline;
}

/** Loads and caches a job's bundle and weights. Only the methods that take a `StepContext` write to the storage. */
export class JobRuntime {
  readonly #downloader = new Downloader();
  readonly #options: RuntimeOptions;
  readonly #policy: string | null | undefined;
  #bundle: { readonly key: string; readonly loaded: Promise<LoadedJob> } | undefined;
  #weights: { readonly sha256: string; readonly tensors: Tensors } | undefined;

  /** `policy` is the app's policy as JSON. Null lifts the stored one, and undefined leaves it alone. */
  constructor(options: RuntimeOptions, policy: string | null | undefined) {
    for (const key of ["threads", "maxMemory", "maxDisk"] as const) {
      const limit = options[key];
      if (limit !== undefined && !(Number.isSafeInteger(limit) && limit > 0)) {
        throw new ConfigError(`\`${key}\` is ${String(limit).slice(0, 60)}. Give a whole number above zero.`);
      }
    }
    this.#policy = policy;
    this.#options = options;
  }

  /** Return the owner's privacy policy as JSON: the one that the app has given, or else the stored one, if any. */
  policy(state: ClientState): string | undefined {
    return this.#policy === undefined ? state.policy : (this.#policy ?? undefined);
  }

  /** Make the body of an enrolment. The protocol lists a device's abilities among its component types. */
  enrolment(credential: string): Enrolment {
    const { engine, components } = this.#options;
    const component_types = [...Object.keys(registry(components)), ...ABILITIES];
    return { credential, engines: [engine.name], component_types };
  }

  /**
   * Fetch the bundle if need be and verify it, or throw the reason why it can never train here. No detached file is
   * fetched and no program runs, so a job that is declined at this point has cost little.
   */
  inspect(welcome: EnrolmentResponse, context: StepContext): Promise<LoadedJob> {
    return this.#fetchBundle(welcome, context);
  }

  /**
   * Complete the bundle with its detached files, and self-test it. Only files that the storage lacks are fetched, and
   * none if the device lacks the memory or the disk, which throws a `ResourceError`.
   */
  async load(welcome: EnrolmentResponse, context: StepContext): Promise<LoadedJob> {
    const { state } = context;
    const loaded = await this.#fetchBundle(welcome, context);
    const { bundle, manifest } = loaded.model;
    const offered = welcome.lean?.detached ?? [];
    const detached = Object.values(manifest.files).filter((hash) => offered.some(({ sha256 }) => sha256 === hash));
    const { maxMemory, maxDisk } = this.#options;
    const bytesIn = (hashes: string[]) =>
      total(offered.map(({ sha256, size }) => (hashes.includes(sha256) ? size : 0)));
    // The packager measures a device that maps the bundle's files, and this one holds them in memory.
    const [files, working] = [(welcome.lean ?? welcome).bundle.size + bytesIn(detached), workingBytes(manifest)];
    requireRoom("memory", (manifest.memory ?? working) + files, maxMemory, usableMemory());
    await attachStored(bundle, state);
    const toStore = bytesIn(bundle.lacking().map(([, hash]) => hash)) + (state.membership.outgoing ? 0 : working);
    const free = await state.freeBytes(toStore, detached);
    requireRoom("disk", files + working, maxDisk, free === undefined ? free : free + files + working - toStore);
    for (const [name, hash] of bundle.lacking()) {
      const blob = offered.find(({ sha256 }) => sha256 === hash);
      if (!blob) throw new BundleError(`The host does not offer the ${name} that its bundle lists. Tell its operator.`);
      const bytes = await this.#downloader.fetch(context, "bundle", blob, mostBytes(manifest));
      await state.save({ detached }, { detached: { [hash]: bytes } });
      await bundle.attach(name, bytes);
    }
    await state.markLoaded(detached);
    const tested = `${nameOf(welcome)} on ${loaded.model.runtime}`;
    if (state.membership.self_tested !== tested) {
      await runSelfTest(loaded.model);
      await state.save({ self_tested: tested });
    }
    return loaded;
  }

  /** Open the stored bundle, which may lack its detached files, or return undefined if there is none. */
  async inspected(state: ClientState): Promise<LoadedJob | undefined> {
    const { welcome } = state.membership;
    return welcome && this.#storedBundle(welcome, state);
  }

  /** Load the job's bundle from the storage, or return undefined if any part of it is not there. */
  async stored(state: ClientState): Promise<LoadedJob | undefined> {
    const loaded = await this.inspected(state);
    if (loaded) await attachStored(loaded.model.bundle, state);
    return loaded?.model.bundle.lacking().length ? undefined : loaded;
  }

  /** Return a task's weights. They become the cached model, unless the task only scores an older version. */
  async weights(job: LoadedJob, { kind, version }: Task, blob: BlobRef, context: StepContext): Promise<Tensors> {
    const [{ model }, { state }] = [job, context];
    const { cached_model } = state.membership;
    const caching = { cached_model: { version, weights: blob } };
    const isOlder = kind === "evaluate" && version < (cached_model?.version ?? 0);
    const stored = await this.#storedWeights(model, blob, state);
    if (stored) {
      if (!isOlder && cached_model?.version !== version) await state.save(caching);
      return stored;
    }
    const limit = model.bundle.read(WEIGHTS).length + ROOM_FOR_METADATA;
    const bytes =
      (await this.#patched(model, blob, context)) ?? (await this.#downloader.fetch(context, "weights", blob, limit));
    const tensors = this.#decode(model, blob, bytes);
    if (!isOlder) await state.save(caching, { files: { weights: bytes } });
    return tensors;
  }

  /** Return the weights of the cached model that `state` names, or undefined if they are gone. */
  async cachedWeights({ model }: LoadedJob, state: ClientState): Promise<Tensors | undefined> {
    const { cached_model } = state.membership;
    return cached_model ? this.#storedWeights(model, cached_model.weights, state) : model.bundle.startingWeights;
  }

  async close(): Promise<void> {
    const closing = this.#bundle;
    this.#bundle = this.#weights = undefined;
    await release(closing?.loaded);
  }

  /** Open the stored bundle, whole or lean, or else download one, which is the lean one if the host offers it. */
  async #fetchBundle(welcome: EnrolmentResponse, context: StepContext): Promise<LoadedJob> {
    const stored = await this.#storedBundle(welcome, context.state);
    if (stored) return stored;
    const bytes = await this.#downloader.fetch(context, "bundle", (welcome.lean ?? welcome).bundle, MAX_BUNDLE_BYTES);
    await context.state.save({}, { files: { bundle: bytes } });
    return this.#open(welcome, bytes, context.state);
  }

  async #storedBundle(welcome: EnrolmentResponse, state: ClientState): Promise<LoadedJob | undefined> {
    if (this.#bundle?.key === this.#keyOf(welcome, state)) return this.#bundle.loaded;
    const bytes = await state.read("bundle", ...hashesOf(welcome));
    return bytes && this.#open(welcome, bytes, state);
  }

  /** Identify a loaded bundle. All that it was checked against is part of the key, since that may become stricter. */
  #keyOf(welcome: EnrolmentResponse, state: ClientState): string {
    const { keys, floors } = state.population;
    return `${nameOf(welcome)} ${this.policy(state)} ${keys.successions.length} ${floors}`;
  }

  /** Load a bundle in place of the last. Callers that overlap share one load, and one that fails is not remembered. */
  #open(welcome: EnrolmentResponse, bytes: Uint8Array, state: ClientState): Promise<LoadedJob> {
    const [key, policy] = [this.#keyOf(welcome, state), this.policy(state)];
    if (this.#bundle?.key === key) return this.#bundle.loaded;
    const options = { ...this.#options, privacy: policy && JSON.parse(policy), floors: floorsOf(state) };
    const opening = { engine: options.engine.name, mayBeLean: Boolean(welcome.lean) };
    const loaded = release(this.#bundle?.loaded)
      .then(async () => openBundle(bytes, await state.signers(), opening))
      .then((bundle) => assemble(bundle, options));
    this.#bundle = { key, loaded };
    return loaded.catch((error) => {
      if (this.#bundle?.loaded === loaded) this.#bundle = undefined;
      throw error;
    });
  }

  async #storedWeights(model: CompiledModel, blob: BlobRef, state: ClientState): Promise<Tensors | undefined> {
    if (blob.sha256 === model.manifest.files[WEIGHTS]) return model.bundle.startingWeights;
    // The weights last decoded may never have been stored, or may have been replaced since.
    if (blob.sha256 !== state.membership.cached_model?.weights.sha256) return undefined;
    if (blob.sha256 === this.#weights?.sha256) return this.#weights.tensors;
    const bytes = await state.read("weights", blob.sha256);
    return bytes && this.#decode(model, blob, bytes);
  }

  /** In a job with tables, try to make a version from the one that is cached, or else from the bundle's own weights. */
  async #patched({ manifest, bundle }: CompiledModel, blob: BlobRef, { state, host }: StepContext) {
    if (!manifest.weights.some(({ by_row }) => by_row) || this.#downloader.hasBegun(blob)) return undefined;
    const cached = state.membership.cached_model?.weights.sha256;
    const stored = cached && (await state.read("weights", cached));
    const [held, old] = stored ? [cached, stored] : [manifest.files[WEIGHTS], bundle.read(WEIGHTS)];
    const patch = held && old.length === blob.size && (await host.patch(state.membership.credential, blob, held));
    const bytes = patch ? patched(old, patch) : undefined;
    return bytes && (await sha256(bytes)) === blob.sha256 ? bytes : undefined;
  }

  #decode({ manifest }: CompiledModel, blob: BlobRef, bytes: Uint8Array): Tensors {
    try {
      const isEncoded = manifest.compression?.download;
      const tensors = isEncoded ? new Codec(manifest, "down").decode(decodeParts(bytes).parts) : decode(bytes).tensors;
      this.#weights = { sha256: blob.sha256, tensors };
      return tensors;
    } catch (cause) {
      throw new BundleError(`The host's weights are unreadable (${reasonOf(cause)}). Tell its operator.`, { cause });
    }
  }
}

/** List the hashes of the whole bundle and of the lean one, if there is one. The device may hold either. */
const hashesOf = ({ bundle, lean }: EnrolmentResponse): string[] => [
  bundle.sha256,
  ...(lean ? [lean.bundle.sha256] : []),
];

const nameOf = (welcome: EnrolmentResponse): string => hashesOf(welcome).join();

/** Return a size that no detached file of the bundle can pass: that of all its tensors, and a header. */
const mostBytes = ({ weights }: Manifest): number =>
  weights.reduce((total, { shape }) => total + MOST_BYTES_PER_VALUE * sizeOf(shape), ROOM_FOR_HEADER);

async function attachStored(bundle: Bundle, state: ClientState): Promise<void> {
  for (const [name, hash] of bundle.lacking()) {
    const bytes = await state.readDetached(hash);
    if (bytes) await bundle.attach(name, bytes);
  }
}

async function assemble(bundle: Bundle, options: RuntimeOptions & PipelineOptions) {
  const model = await CompiledModel.load(bundle, options.engine, options.threads);
  try {
    return { model, pipeline: new Pipeline(model, options) };
  } catch (error) {
    await model.release();
    throw error;
  }
}

async function release(loading: Promise<LoadedJob> | undefined): Promise<void> {
  const loaded = await loading?.catch(() => undefined);
  await loaded?.model.release();
}
