/**
 * The device's side of the protocol, a step at a time. Whenever the device is killed, and whatever the network loses:
 *
 * - its credential is stored before the host hears of it, so it enrols once;
 * - an answer, its privacy charge and the tensors that it leaves are stored together before a byte of it is sent;
 * - only those bytes are ever sent as that ticket's update, so no ticket is noised or charged twice.
 */

import { type Attributes, checkedAttributes, unmetCondition } from "../bundle/eligibility.ts";
import type { Manifest } from "../bundle/manifest.ts";
import { ExampleStore } from "../data/store.ts";
import { DataError, EdgeError, Refused, ResourceError } from "../errors.ts";
import { sha256 } from "../files.ts";
import { examplesFor } from "../pipeline/holdout.ts";
import { type Idle, nothingToLearn } from "../pipeline/readiness.ts";
import { FRESH_STATE } from "../pipeline/state.ts";
import { countUnprotected } from "../privacy/ledger.ts";
import { admitLedger } from "../privacy/policy.ts";
import { restarted } from "../protocol/link.ts";
import { type BlobRef, type CheckInResponse, packUpload, type Task } from "../protocol/messages.ts";
import type { Batch } from "../tensors.ts";
import { reconcile } from "./backup.ts";
import { Outage } from "./outage.ts";
import type { JobRuntime, LoadedJob, StepContext } from "./runtime.ts";
import { type ClientState, floorsOf, type Outgoing } from "./state.ts";
import { type Listener, type Step, termsOf } from "./status.ts";
import { HostUnavailable } from "./transport.ts";
import { Uploader } from "./uploader.ts";
import { Aborted, bounded, unlessAborted } from "./waiting.ts";

/** How long a device that was told of the job's end looks for the host, which may be back with more rounds. */
const AFTER_END_SECONDS = 15;

/** The fewest seconds for which a device that is idle waits before it looks again. */
export const IDLE_SECONDS = 1;

export const ABORTED: Step = { status: "aborted", retryAfter: 0 };

type DataSource = (manifest: Manifest, signal: AbortSignal) => Batch | Promise<Batch>;

export interface DataSources {
  /**
   * A store, or a function that gives the examples before each task, and again if the task was waited for. What it
   * throws ends the run, but in a population an `EdgeError` only skips the job. A device that only predicts needs none.
   */
  readonly data?: DataSource | ExampleStore;
  /** Gives examples to score on, in a job whose devices evaluate. With these, all of `data` is trained on. */
  readonly testData?: DataSource;
  /** What a job's `eligibility` is tested on. A function is asked before each check-in. They never leave the device. */
  readonly attributes?: Attributes | (() => Attributes | Promise<Attributes>);
}

interface Examples {
  readonly training: Batch;
  readonly test?: Batch;
  readonly idle?: Idle;
  /** Whether the host may not be told that the device is idle, so that the device keeps away from it. */
  readonly isSecret?: boolean;
}

export class DeviceLoop {
  readonly #runtime: JobRuntime;
  readonly #uploader: Uploader;
  readonly #sources: { readonly data: DataSource; readonly testData?: DataSource };
  readonly #store: ExampleStore | undefined;
  /** A store's examples as they were last checked. */
  #checked: Examples | undefined;
  readonly #attributes: NonNullable<DataSources["attributes"]>;
  #idle: Idle | undefined;
  #agreedTerms: string | undefined;
  #isDataChecked = false;
  #outage: Outage | undefined;
  /** The verified job, which may yet lack its weights. */
  #inspected: LoadedJob | undefined;
  /** The loaded job. It is undefined until the device has enrolled and passed the self-test. */
  job: LoadedJob | undefined;
  /** Whether the host last said that the job had failed. */
  jobFailed = false;

  constructor(runtime: JobRuntime, { data = noData, testData, attributes = {} }: DataSources) {
    this.#attributes = typeof attributes === "function" ? attributes : checkedAttributes(attributes);
    this.#runtime = runtime;
    this.#uploader = new Uploader(runtime);
    this.#store = data instanceof ExampleStore ? data : undefined;
    this.#sources = { data: data instanceof ExampleStore ? (manifest) => data.examples(manifest) : data, testData };
  }

  /** Take no task on other terms than these, which the app has been given to show. The host can swap the bundle. */
  pinTerms(job: LoadedJob): void {
    this.#agreedTerms = termsOf(job.pipeline);
  }

  /** Try once to join the job. */
  prepare(context: StepContext): Promise<Step> {
    return this.#attempt(context, async () => {
      await this.#join(context);
      return { status: "waiting", retryAfter: 0 };
    });
  }

  /** Enrol in a population's job and verify it, without its weights. Throw if the device may not train in it. */
  async inspect(context: StepContext): Promise<LoadedJob> {
    const { state } = context;
    const isCurrent = this.#inspected && this.#inspected === (await this.#runtime.inspected(state));
    const job = (isCurrent && this.#inspected) || (await this.#enrol(context));
    checkLedger(state);
    return job;
  }

  /** Do all that can be done without waiting, up to one task. What no retry can mend throws an `EdgeError`. */
  step(context: StepContext): Promise<Step> {
    return this.#attempt(context, async () => {
      await this.forgetIfCleared(context.state);
      const { outgoing } = context.state.membership;
      if (outgoing?.status === "pending") return this.#uploader.send(context, outgoing);
      return this.#askForWork(context, await (context.state.parent ? this.inspect(context) : this.#join(context)));
    });
  }

  close(): Promise<void> {
    this.job = this.#inspected = this.#checked = undefined;
    return this.#runtime.close();
  }

  async #attempt(context: StepContext, advance: () => Promise<Step>): Promise<Step> {
    if (context.signal.aborted) return ABORTED;
    try {
      const step = await advance();
      this.#outage = undefined;
      return step;
    } catch (error) {
      if (error instanceof Aborted) return ABORTED;
      const unavailable = error instanceof Refused ? await this.#recover(context.state, error) : error;
      if (!(unavailable instanceof HostUnavailable)) throw error;
      return this.#retry(context, unavailable);
    }
  }

  /** Turn a refusal that the device can recover from into a reason to retry. Return undefined if it is final. */
  async #recover(state: ClientState, { code }: Refused): Promise<HostUnavailable | undefined> {
    if (code === "unknown_blob" && this.job) return new HostUnavailable("the task's weights are gone");
    const { welcome, outgoing } = state.membership;
    if (code !== "bad_token" || !welcome) return undefined;
    // The host has forgotten a device that it enrolled, so it was restored from a backup.
    this.job = this.#inspected = undefined;
    await state.save({ welcome: undefined, outgoing: outgoing && { ...outgoing, status: "settled" } });
    return new HostUnavailable("it no longer knows this device, which will enrol again");
  }

  #retry({ state, emit }: StepContext, unavailable: HostUnavailable): Step {
    this.#outage ??= new Outage();
    const { ended_as } = state.membership;
    if (ended_as && this.#outage.seconds >= AFTER_END_SECONDS) return end(emit, ended_as);
    return this.#outage.retry(unavailable, emit);
  }

  /** Enrol and load the bundle. This is done at each start, since the host may have a new bundle. */
  async #join(context: StepContext): Promise<LoadedJob> {
    // Another tab may have taken up a new bundle, and the runtime then lets go of the old one.
    if (this.job && this.job === (await this.#runtime.stored(context.state))) return this.job;
    const job = await this.#enrol(context);
    await this.#load(context);
    return job;
  }

  async #load(context: StepContext): Promise<void> {
    const { welcome, credential } = context.state.membership;
    try {
      if (welcome) this.job ??= await this.#runtime.load(welcome, context);
    } catch (error) {
      // The host is told which resource is short, but not by how much.
      if (error instanceof ResourceError) {
        await context.host.standBy(credential, `too_little_${error.resource}`).catch(() => {});
      }
      throw error;
    }
  }

  async #enrol(context: StepContext): Promise<LoadedJob> {
    const { state, host, signal, backup } = context;
    const { credential, welcome: known } = state.membership;
    this.job = this.#inspected = undefined;
    if (!known) await state.save({ credential });
    const welcome = await host.enrol(this.#runtime.enrolment(credential)).catch((error) => {
      if (known && error instanceof Refused && error.code === "bad_token") return known;
      throw error;
    });
    await state.save({ welcome, session: restarted(state.membership.session) });
    const job = await this.#runtime.inspect(welcome, context);
    if (backup) await reconcile(state, backup, signal);
    checkLedger(state);
    this.#inspected = job;
    return job;
  }

  async #askForWork(context: StepContext, job: LoadedJob): Promise<Step> {
    const { state, signal, emit } = context;
    if (this.#agreedTerms && this.#agreedTerms !== termsOf(job.pipeline)) {
      throw new EdgeError(
        "This job has changed its privacy terms, or what it sends. Reload the page, or restart the app, to see how.",
      );
    }
    checkLedger(state);
    if (state.membership.lost_id) return end(emit, "retired");
    const unmet = await this.unmetCondition(job, signal);
    // Data that does not fit should not take a place in a round, and hold it up.
    const examples = unmet || this.#isDataChecked ? undefined : await this.#checkedExamples(job, signal);
    const idle = unmet ?? examples?.idle;
    if (idle && idle.reason !== this.#idle?.reason)
      console.warn("This device takes no training task for now:", idle.text);
    this.#idle = idle;
    if (idle && examples?.isSecret) {
      emit({ type: "idle", ...idle });
      return { status: "waiting", retryAfter: IDLE_SECONDS };
    }
    // A population's job costs a device its weights only once the device and its data are known to fit.
    if (!idle) await this.#load(context);
    const response = await checkIn(context, idle);
    const { status, task, weights, retry_after, round, rounds } = response;
    this.jobFailed = response.stopped === "failed";
    if (status === "finished" || status === "retired") {
      await state.save({ ended_as: status });
      return end(emit, status);
    }
    if (state.membership.ended_as) await state.save({ ended_as: undefined });
    if (round && rounds) emit({ type: "round", round, rounds });
    if (idle && (!task || idle.reason === "ineligible")) {
      emit({ type: "idle", ...idle });
      return { status: "waiting", retryAfter: Math.max(bounded(retry_after), IDLE_SECONDS) };
    }
    if (!task || !weights) {
      emit({ type: "waiting", isPaused: Boolean(response.paused) });
      return { status: "waiting", retryAfter: bounded(retry_after) };
    }
    const { outgoing } = state.membership;
    if (outgoing?.ticket === task.ticket) return this.#send(context, outgoing);
    await this.#load(context); // A device with nothing to train on may still be asked to evaluate.
    await this.#beginTask(context, job);
    if (state.membership.lost_id) return end(emit, "retired");
    return this.#send(context, await this.#answer(context, job, task, weights, examples));
  }

  async #send(context: StepContext, outgoing: Outgoing): Promise<Step> {
    await this.forgetIfCleared(context.state);
    return this.#uploader.send(context, outgoing);
  }

  /** Erase all that came of a store's examples if it has been cleared, even while the device was not running. */
  async forgetIfCleared(state: ClientState): Promise<void> {
    const [generation, known] = [await this.#store?.generation(), state.membership.store_generation];
    if (generation === undefined || generation === known) return;
    if (known !== undefined) await state.forget();
    this.#checked = undefined;
    await state.save({ store_generation: generation });
  }

  /** Note that the host counts this task if the job is private, and learn what other storages have spent. */
  async #beginTask({ state, signal, backup }: StepContext, { pipeline: { privacy } }: LoadedJob): Promise<void> {
    if (backup && privacy) {
      if (await reconcile(state, backup, signal, { hostCounts: privacy.mode !== "local" })) return;
      throw new EdgeError(
        "The backup of the privacy spent was not kept, so a later visit could spend the same budget again. " +
          "Allow this site's cookies, or ask the host's operator to let them through.",
      );
    }
    if (privacy && !state.membership.counted) await state.save({ counted: true });
  }

  /** Return the condition of the job that the device's attributes do not meet, if there is one. */
  async unmetCondition({ model }: LoadedJob, signal: AbortSignal): Promise<Idle | undefined> {
    const given = this.#attributes;
    const attributes = typeof given === "function" ? await unlessAborted(Promise.resolve(given()), signal) : given;
    if (signal.aborted) throw new Aborted();
    const unmet = unmetCondition(model.manifest.eligibility, checkedAttributes(attributes as Attributes));
    return unmet && { reason: "ineligible", ...unmet };
  }

  /** Read the examples and check them. A device that fails the check does not check in, so the host learns nothing. */
  async #checkedExamples(job: LoadedJob, signal: AbortSignal): Promise<Examples> {
    const examples = await this.#examples(job, signal);
    const { training, test } = examples;
    if (this.#checked?.training === training && this.#checked.test === test) return this.#checked;
    let checked: Examples;
    try {
      await job.pipeline.check(training, { signal, test });
      checked = { training, test, idle: job.pipeline.whyIdle(training, test) };
    } catch (error) {
      if (signal.aborted) throw new Aborted();
      // Under local noise, having nothing to learn from is a fault of other data, but a store may yet fill.
      const { manifest } = job.model;
      const idle = nothingToLearn(examplesFor("train", manifest, FRESH_STATE, training, test).examples, manifest);
      if (!(this.#store && error instanceof DataError && idle)) throw error;
      checked = { training, test, idle, isSecret: true };
    }
    if (this.#store) this.#checked = checked;
    else this.#isDataChecked = !checked.idle;
    return checked;
  }

  async #examples({ model: { manifest } }: LoadedJob, signal: AbortSignal): Promise<Examples> {
    const ask = async (source: DataSource, option: "data" | "testData") => {
      const examples = await unlessAborted(Promise.resolve(source(manifest, signal)), signal);
      if (signal.aborted) throw new Aborted();
      if (!examples) throw new TypeError(`\`${option}\` must give a Batch, as readExamples and fitExamples do`);
      return examples;
    };
    const { data, testData } = this.#sources;
    this.#isDataChecked = false;
    const training = await ask(data, "data");
    const test = testData && manifest.holdout !== undefined ? await ask(testData, "testData") : undefined;
    return { training, test };
  }

  async #answer(context: StepContext, job: LoadedJob, task: Task, blob: BlobRef, examples?: Examples) {
    const { state, signal, emit } = context;
    const weights = await this.#runtime.weights(job, task, blob, context);
    const type = task.kind === "train" ? "training" : "evaluating";
    const onProgress = (done: number, total: number) => emit({ type, done, total });
    const { training, test } = examples ?? (await this.#examples(job, signal));
    const before = await state.taskState();
    if (!before) console.warn("This device has lost the tensors that it kept for this job, and starts them afresh.");
    const options = { signal, onProgress, test, updates: state.membership.updates };
    const result = await job.pipeline.run(task, weights, training, before ?? state.device, options);
    const { report, tensors, failure } = result;
    // An abort is not reported, so that the task is still this device's if it is soon back.
    if (report.outcome === "aborted" && signal.aborted) throw new Aborted();
    const isCharged = result.state.ledger.releases > state.device.ledger.releases;
    const isUnprotected = !isCharged && (report.outcome === "done" || report.outcome === "failed");
    const ledger = isUnprotected ? countUnprotected(result.state.ledger) : result.state.ledger;
    const [{ ticket, version }, { policy }, body] = [task, state, packUpload(report, tensors)];
    const floors = state.population.floors.length || undefined;
    const outgoing: Outgoing = { ticket, version, sha256: await sha256(body), status: "pending", policy, floors };
    await state.saveAnswer(outgoing, body, { ...result.state, ledger });
    this.#isDataChecked = false;
    if (failure) {
      console.warn("A task failed:", failure.text);
      const { cause, text: reason } = failure;
      emit({ type: report.outcome === "done" ? "untrained" : "dropped", cause, reason });
    }
    return outgoing;
  }
}

/** Check in, or stand by if the device is idle. A host of the first release knows only checking in. */
async function checkIn({ state, host }: StepContext, idle: Idle | undefined): Promise<CheckInResponse> {
  const { credential, outgoing } = state.membership;
  try {
    if (idle) return await host.standBy(credential, idle.reason);
  } catch (error) {
    if (!(error instanceof Refused && error.code === "unknown_route") || idle?.reason === "ineligible") throw error;
  }
  return host.checkIn(credential, outgoing?.ticket);
}

function end(emit: Listener, status: "finished" | "retired"): Step {
  emit({ type: status });
  return { status, retryAfter: 0 };
}

/** Throw if the stored policy, or a floor, can no longer hold for this ledger. */
function checkLedger(state: ClientState): void {
  admitLedger(state.policy && JSON.parse(state.policy), floorsOf(state), state.device.ledger);
}

export function noData(): never {
  throw new EdgeError("This device has nothing to train on. Give it `data`.");
}
