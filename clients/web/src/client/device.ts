/** `Device`, the class that an app embeds. */

import { type Encodings, encodingsOf } from "../columns.ts";
import type { Example } from "../data/packing.ts";
import { encodeRecords, isRecordList } from "../data/stored.ts";
import { Busy, EdgeError, Refused } from "../errors.ts";
import { type PrivacyPolicy, settlePolicy } from "../privacy/policy.ts";
import { isOfPopulation, type JoinLink, parseLink, sessionText } from "../protocol/link.ts";
import type { Tensor, Tensors } from "../tensors.ts";
import type { Backup } from "./backup.ts";
import { HostClient } from "./host.ts";
import { type DataSources, DeviceLoop } from "./loop.ts";
import { PopulationLoop, type PopulationOptions } from "./population.ts";
import { type PromotedModel, Promotions } from "./promotions.ts";
import { JobRuntime, type RuntimeOptions, type StepContext } from "./runtime.ts";
import { ClientState, type Storage } from "./state.ts";
import type { Departure, JobInfo, Listener, PopulationInfo, Progress, Step, Summary } from "./status.ts";
import { type Fetch, fetchFor, HostUnavailable, type Network } from "./transport.ts";
import { Aborted, sleep } from "./waiting.ts";

/** How long leaving waits for the host, before it goes ahead without. */
const LEAVE_SECONDS = 5;

/** The step of a device in a population that finds its storage in use, as by a tab that fetches the model. */
const YIELDED: Step = { status: "waiting", retryAfter: 1 };

export interface DeviceOptions extends RuntimeOptions, Network, DataSources, PopulationOptions {
  readonly link: string;
  readonly storage: Storage;
  /** Where to keep a copy of the privacy ledger, if the platform may erase the storage. */
  readonly backup?: Backup;
  /**
   * The owner's policy. It is stored, and holds until another replaces it or `"any"` lifts it. A device that has none
   * accepts the job's privacy settings, including none.
   */
  readonly privacy?: PrivacyPolicy | "any";
  readonly onEvent?: Listener;
}

/**
 * One device in the job or the population that a link names. A mistake, or the host's refusal, throws an `EdgeError`.
 *
 * `progress` and `predict` may be called at any time. The other methods run one at a time, and lock the storage. A
 * run in a population has no end, so it lets them in between its steps.
 */
export class Device {
  readonly #link: JoinLink;
  readonly #fetch: Fetch;
  readonly #storage: Storage;
  readonly #backup: Backup | undefined;
  readonly #emit: Listener;
  readonly #runtime: JobRuntime;
  readonly #loop: DeviceLoop;
  readonly #promotions: Promotions;
  /** What takes the place of the loop, on a population's link. */
  readonly #population: PopulationLoop | undefined;
  /** What stops each run in a population that is under way. */
  readonly #runs = new Set<AbortController>();
  #queue: Promise<unknown> = Promise.resolve();

  constructor(options: DeviceOptions) {
    this.#emit = isolated(options.onEvent);
    this.#backup = options.backup;
    this.#link = parseLink(options.link);
    this.#fetch = fetchFor(this.#link, options);
    this.#storage = options.storage;
    // The policy is checked and copied now, so a mistake shows before any download, and later edits do not count.
    const { privacy } = options;
    const policy = privacy === undefined ? undefined : privacy === "any" ? null : JSON.stringify(settlePolicy(privacy));
    const given = { ...options };
    this.#runtime = new JobRuntime(given, policy);
    this.#loop = new DeviceLoop(this.#runtime, given);
    this.#promotions = new Promotions(given.engine);
    const newLoop = () => new DeviceLoop(new JobRuntime(given, policy), given);
    if (isOfPopulation(this.#link)) this.#population = new PopulationLoop(this.#link, given, newLoop, this.#promotions);
  }

  /** Enrol, and fetch, verify and self-test the bundle. It needs no data, and waits for a host that is away. */
  async prepare(signal = never()): Promise<JobInfo> {
    if (this.#population) throw new EdgeError("This link is a population's, which has many jobs. Call join instead.");
    const loop = this.#loop;
    const job =
      loop.job ??
      (await this.#locked(signal, async (context) => {
        for (;;) {
          const { status, retryAfter } = await loop.prepare(context);
          if (loop.job) return loop.job;
          if (status === "aborted") throw signal.reason ?? new EdgeError("Joining was aborted.");
          if (status !== "offline") throw new EdgeError("This job has no more work for you, and its host has gone.");
          await sleep(retryAfter, signal);
        }
      }));
    loop.pinTerms(job);
    const { model, pipeline } = job;
    return { name: model.manifest.name, manifest: model.manifest, privacy: pipeline.privacy, sends: pipeline.sends };
  }

  /** Enrol in a population, and verify the jobs under way. It needs no data, and waits for a host that is away. */
  async join(signal = never()): Promise<PopulationInfo> {
    const population = this.#requirePopulation("Call prepare instead.");
    for (;;) {
      const result = await this.#locked(signal, (context) => population.survey(context));
      if (!("status" in result)) return result;
      if (result.status === "aborted") throw signal.reason ?? new EdgeError("Joining was aborted.");
      await sleep(result.retryAfter, signal);
    }
  }

  /**
   * Take steps until the job is over, this device is retired, or `signal` fires. In a population, go from job to job
   * until `signal` fires or the device leaves.
   */
  run(signal = never()): Promise<Summary> {
    if (this.#population) return this.#follow(this.#population, signal);
    return this.#locked(signal, async (context) => {
      for (;;) {
        const { status, retryAfter } = await this.#loop.step(context);
        if (status === "finished" || status === "retired" || status === "aborted") {
          return { stopped: status, jobFailed: this.#loop.jobFailed, ...(await this.progress()) };
        }
        await sleep(retryAfter, signal);
      }
    });
  }

  /** Do all that can be done without waiting, up to one task, for a background job whose system does the waiting. */
  step(signal = never()): Promise<Step> {
    return this.#locked(signal, (context) => (this.#population ?? this.#loop).step(context));
  }

  /**
   * Return the population's promoted model, verified, or null if it has none. It needs no data. If the host is away, or
   * offers a model that fails its checks, this is the one that the device has kept.
   */
  async promotedModel(signal = never()): Promise<PromotedModel | null> {
    const population = this.#requirePopulation("Only a population has a promoted model, so call predict instead.");
    const fault = await this.#locked(signal, (context) => population.fetchModel(context)).catch(
      unlessBusy((error) => error),
    );
    const model = await this.#promotions.kept(() => this.#open());
    if (!model && fault) throw fault;
    return model ? { ...model, isCurrent: !fault } : null;
  }

  /** Return the device's progress. It is read from the storage, and needs no host. */
  async progress(): Promise<Progress> {
    const state = await this.#open();
    if (this.#population) return this.#population.progress(state);
    const { updates, cached_model, outgoing, lost_id: hasLostId = false } = state.membership;
    const pipeline = (await this.#runtime.stored(state))?.pipeline;
    const spending = pipeline?.budget(state.device, updates) ?? null;
    const privacy = spending && hasLostId ? { ...spending, releasesLeft: 0 } : spending;
    const hasUnsent = outgoing?.status === "pending";
    return { updates, version: cached_model?.version ?? 0, privacy, hasUnsent, hasLostId };
  }

  /**
   * Return the model's output for any number of rows, under the latest weights and the device's local tensors. In a
   * population it is the promoted model's, and the host is asked only if the device has kept none. A job with
   * `data.columns` also takes a list of raw records.
   */
  async predict(rows: Tensors | readonly Example[]): Promise<Tensor> {
    const featuresOf = (encodings?: Encodings) => (isRecordList(rows) ? encodeRecords(rows, encodings) : rows);
    if (this.#population) {
      const kept = () => this.#promotions.kept(() => this.#open());
      const model = (await kept()) ?? ((await this.promotedModel()) && (await kept()));
      if (!model) throw new EdgeError("This population has no promoted model yet. Ask its operator to promote one.");
      return this.#promotions.predict(model, featuresOf(model.encodings));
    }
    // Readers take no lock, so a task may replace the weights between reading their hash and reading them.
    for (let attempt = 0; attempt < 2; attempt++) {
      const state = await this.#open();
      const job = await this.#runtime.stored(state);
      if (!job) throw new EdgeError("This device has no model yet. Call prepare first.");
      const weights = await this.#runtime.cachedWeights(job, state);
      const device = job.model.bundle.local.size > 0 ? await state.taskState() : state.device;
      const features = featuresOf(encodingsOf(job.model.manifest));
      if (weights && device) return job.pipeline.predict(weights, features, device);
    }
    throw new EdgeError("This device has lost the model's weights. Its next task will bring them.");
  }

  /**
   * Erase what came of the examples so far: an update that is still unsent, and any tensors that tasks have left.
   * Call it when the owner removes examples, unless by a store's `clear`. What was charged stays spent.
   */
  forget(): Promise<void> {
    return this.#locked(never(), ({ state }) => state.forget());
  }

  /**
   * Give back any task, tell the host, and erase all of this job or population but the privacy spent. It needs no
   * `prepare`, and goes ahead if the host is away. The device may join again later.
   */
  leave(): Promise<Departure> {
    for (const run of this.#runs) run.abort();
    const deadline = new AbortController();
    return this.#locked(deadline.signal, async ({ state, host }) => {
      const timer = setTimeout(() => deadline.abort(), 1000 * LEAVE_SECONDS);
      const answer = state.isMember ? await tellOfLeaving(host, state.membership.credential) : "heard";
      clearTimeout(timer);
      const keepsId = answer === "revoked" || (answer !== "replaced" && Boolean(state.membership.counted));
      await state.leave(keepsId);
      await this.#release();
      return { isHeard: answer !== "unheard", keepsId };
    });
  }

  /** Free the engine's memory, once the work in hand has ended. A later call loads the model again. */
  close(): Promise<void> {
    return this.#queued(() => this.#release());
  }

  async #follow(population: PopulationLoop, given: AbortSignal): Promise<Summary> {
    const run = new AbortController();
    const [{ signal }, stop] = [run, () => run.abort()];
    if (given.aborted) stop();
    given.addEventListener("abort", stop);
    this.#runs.add(run);
    try {
      // Only a storage that is in use at the start is a mistake. Later it is the device's own app, between two steps.
      let step = await this.#locked(signal, (context) => population.begin(context));
      while (step.status !== "aborted") {
        await sleep(step.retryAfter, signal);
        if (signal.aborted) break;
        step = await this.#locked(signal, (context) => population.resume(context)).catch(unlessBusy(() => YIELDED));
      }
    } finally {
      given.removeEventListener("abort", stop);
      this.#runs.delete(run);
    }
    return { stopped: "aborted", jobFailed: false, ...(await this.progress()) };
  }

  #requirePopulation(advice: string): PopulationLoop {
    if (!this.#population) throw new EdgeError(`This link is one job's, and not a population's. ${advice}`);
    return this.#population;
  }

  async #release(): Promise<void> {
    await Promise.all([this.#loop.close(), this.#population?.close(), this.#promotions.close()]);
  }

  #open(): Promise<ClientState> {
    return ClientState.open(this.#storage, this.#link);
  }

  #locked<T>(signal: AbortSignal, work: (context: StepContext) => Promise<T>): Promise<T> {
    const locked = async () => {
      const state = await this.#open();
      const policy = this.#runtime.policy(state);
      if (policy !== state.policy) await state.save({}, { policy: policy ?? null });
      const host = new HostClient(this.#link, this.#fetch, signal, () => sessionText(state.membership.session));
      return work({ state, host, signal, backup: this.#backup, emit: this.#emit });
    };
    return this.#queued(() => this.#storage.exclusively(locked));
  }

  #queued<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }
}

async function tellOfLeaving(
  host: HostClient,
  credential: string,
): Promise<"heard" | "revoked" | "replaced" | "unheard"> {
  try {
    await host.leave(credential);
    return "heard";
  } catch (error) {
    if (!(error instanceof EdgeError || error instanceof HostUnavailable || error instanceof Aborted)) throw error;
    const code = error instanceof Refused ? error.code : "";
    if (code === "revoked" || code === "replaced") return code;
    // A host that knows neither the link nor the device has nothing to give up.
    return ["unknown_job", "unknown_population", "bad_token"].includes(code) ? "heard" : "unheard";
  }
}

/** Make a handler that gives `fallback` for a storage that is in use, and throws any other error again. */
const unlessBusy =
  <T>(fallback: (error: Busy) => T) =>
  (error: unknown): T => {
    if (error instanceof Busy) return fallback(error);
    throw error;
  };

const never = (): AbortSignal => new AbortController().signal;

/** Wrap a listener so that its exception is an uncaught one, as in the DOM. In mid-task it would waste a release. */
function isolated(listener: Listener | undefined): Listener {
  return (event) => {
    try {
      listener?.(event);
    } catch (error) {
      setTimeout(() => {
        throw error;
      });
    }
  };
}
