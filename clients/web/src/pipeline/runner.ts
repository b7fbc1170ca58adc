/** Runs one task from end to end: the in filters, the executor, the out filters, the gate and the encoding. */

import { inputsOf, leastLength, type Manifest, TALLY } from "../bundle/manifest.ts";
import { columnsIn, encodingsOf } from "../columns.ts";
import { buildPlan, type Components } from "../components/builder.ts";
import { Evaluator } from "../components/evaluator.ts";
import { registry } from "../components/index.ts";
import { countsClasses, Scorecard } from "../components/scorecard.ts";
import { rawStats } from "../components/stats.ts";
import { batches, DLTrainer } from "../components/trainer.ts";
import { Codec } from "../compression.ts";
import { fitted, lengthsIn } from "../engines/compiled.ts";
import type { Model } from "../engines/interface.ts";
import { ConfigError, DataError } from "../errors.ts";
import { applyFilters, checked, type Failure, failureOf, stopIfAborted } from "../failures.ts";
import type { Context, EventHandler, Executor, Filter, Payload } from "../interfaces.ts";
import type { PrivacyTerms } from "../privacy/guarantee.ts";
import { isDPFilter, LocalDP } from "../privacy/local.ts";
import { guaranteeOf } from "../privacy/modes.ts";
import { type Policy, type PrivacyPolicy, settlePolicy } from "../privacy/policy.ts";
import { type PrivateScores, scoreVector } from "../privacy/scores.ts";
import type { Report, Task } from "../protocol/messages.ts";
import type { Parts } from "../safetensors.ts";
import { isUploaded, type Label } from "../specs.ts";
import {
  type Batch,
  batchOf,
  concatenate,
  labelsOf,
  numbersOf,
  rowsOf,
  sizeOf,
  type Tensor,
  type Tensors,
  tensorOf,
} from "../tensors.ts";
import { admit, admitTotals, type Disclosure, openReport } from "./gate.ts";
import { examplesFor } from "./holdout.ts";
import { checkConfig, DeviceBudget, PrivateRelease, type Spending } from "./private-release.ts";
import { belowMinimum, type Idle, nothingToLearn } from "./readiness.ts";
import { type DeviceState, ErrorFeedback, FRESH_STATE, ModelWithLocalTensors } from "./state.ts";

/** How often a task lets the event loop run. A pause then feels instant, and a timer's 4 ms floor costs little. */
const YIELD_EVERY_MS = 100;

/** What an app adds to a job. Its filters go outermost, first in and last out, so that no config can undo them. */
export interface PipelineOptions {
  readonly components?: Components;
  readonly inFilters?: readonly Filter[];
  readonly outFilters?: readonly Filter[];
  /** The owner's policy. Without one, the device accepts the job's privacy settings, including none. */
  readonly privacy?: PrivacyPolicy;
  /** The floors of the job's population, which hold beside the owner's policy. */
  readonly floors?: readonly Policy[];
}

export interface RunOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (done: number, total: number) => void;
  /** How many of this device's updates the job's host has accepted. */
  readonly updates?: number;
  /** The app's own examples to score on, in place of some held back. */
  readonly test?: Batch;
}

interface TaskResult {
  readonly report: Report;
  /** The update as the job encodes it, or the totals of an evaluation's metrics. */
  readonly tensors: Parts;
  /** The state after the task. Store it before sending the rest, or a crash could forget a privacy charge. */
  readonly state: DeviceState;
  /** The task's failure, if any. The report has only its cause, and under privacy no trace of it. */
  readonly failure?: Failure;
}

/** A bundle's plan, ready to run. It keeps nothing of a task. */
export class Pipeline {
  readonly privacy: PrivacyTerms | null;
  readonly sends: Disclosure;
  readonly #model: Model;
  readonly #codec: Codec;
  readonly #inFilters: readonly Filter[];
  readonly #outFilters: readonly Filter[];
  readonly #handlers: readonly EventHandler[];
  /** A bundle with no `score` has no executor of evaluations. */
  readonly #executors: { readonly train: Executor; readonly evaluate?: Executor };
  readonly #trainer: DLTrainer;
  readonly #release: PrivateRelease;
  /** The budget is null in a job without privacy. */
  readonly #budget: DeviceBudget | null;
  /** How many totals an evaluation sends under each name. */
  readonly #totals: ReadonlyMap<string, number>;

  constructor(
    model: Model,
    { components, inFilters = [], outFilters = [], privacy, floors = [] }: PipelineOptions = {},
  ) {
    const config = buildPlan(model.manifest.plan, registry(components));
    this.#model = model;
    this.#codec = new Codec(model.manifest);
    this.#inFilters = [...inFilters, ...config.inFilters];
    this.#outFilters = [...config.outFilters, ...outFilters];
    this.#handlers = config.handlers;
    const { score, metrics = [] } = model.manifest;
    const scorecard = score && new Scorecard(score, metrics, components);
    const evaluate = scorecard && (config.evaluate ?? new Evaluator(config.trainer, scorecard));
    this.#totals = scorecard?.sizes ?? new Map();
    this.#trainer = config.trainer;
    this.#executors = { train: config.train, evaluate };
    if (this.#inFilters.some(isDPFilter)) {
      throw new ConfigError(
        "Filter.DP in `in_filters` would noise the host's model, not the update; use `out_filters`",
      );
    }
    const policy = settlePolicy(privacy);
    const guarantee = model.manifest.privacy ? guaranteeOf(model.manifest.privacy) : null;
    checkConfig(config, guarantee);
    const privateScores = model.manifest.private_scores;
    if (privateScores && !guarantee && !config.outFilters.some(isDPFilter)) {
      throw new ConfigError("the bundle asks for private scores, but has no privacy; package it again");
    }
    this.#release = new PrivateRelease(guarantee, config, [...outFilters]);
    this.#budget = DeviceBudget.of(guarantee, this.#release.localGuarantees, policy, floors);
    this.privacy = this.#budget?.guarantee.terms ?? null;
    const isRaw = !this.#budget && [policy, ...floors].every((each) => each.raw_statistics);
    const buffers = model.manifest.weights.filter((weight) => weight.kind === "buffer" && isUploaded(weight));
    this.sends = {
      buffers: buffers.map(({ name }) => name),
      tables: model.manifest.weights.filter(({ by_row }) => by_row).map(({ name }) => name),
      counted: model.manifest.component_types.includes(TALLY)
        ? Object.values(encodingsOf(model.manifest)).flatMap(columnsIn)
        : [],
      scores: privateScores?.metrics.map(({ name }) => name) ?? [],
      exampleCount: isRaw,
      stats: isRaw ? rawStats(config) : [],
      noisedStats: this.#release.loss ? ["loss"] : [],
      metrics: isRaw && Boolean(score),
      totals: isRaw ? [...this.#totals.keys()] : [],
      classCounts: isRaw && Boolean(score) && metrics.some(countsClasses),
      failureCause: isRaw,
    };
  }

  /** Return what a device has spent after so many accepted updates, or null in a job without privacy. */
  budget({ ledger }: DeviceState, updates = 0): Spending | null {
    return this.#budget?.spending(ledger, updates) ?? null;
  }

  /**
   * Throw a `DataError` if a task could only fail on these examples. Only local noise also turns away a device with
   * nothing to learn from, since the other modes promise that such a device looks like any other.
   */
  async check(examples: Batch, { signal, test }: RunOptions): Promise<void> {
    const trainer = this.#executors.train;
    if (!(trainer instanceof DLTrainer)) return; // Another executor reads the examples in its own way.
    const task: Task = { ticket: "", kind: "train", version: 0, lr: 0 };
    const { manifest } = this.#model;
    const rows = examplesFor("train", manifest, FRESH_STATE, examples, test).examples;
    const context = this.#contextFor(task, this.#model, rows, { signal });
    for (const stored of batches(rows, manifest.train.max_batch)) {
      requireFit(stored, await trainer.prepare(stored, context), manifest);
      await context.advance(0, 1); // Nobody is told of this progress, but an abort is heard.
    }
    if (this.#budget?.guarantee instanceof LocalDP) requireSignal(rows, manifest);
  }

  /** Return why these examples give the device no place in a round, if they do not. */
  whyIdle(examples: Batch, test?: Batch): Idle | undefined {
    const [{ manifest }, { exampleCount }] = [this.#model, this.sends];
    const ineligible = belowMinimum(examples, manifest, exampleCount);
    if (ineligible || !exampleCount || !(this.#executors.train instanceof DLTrainer)) return ineligible;
    return nothingToLearn(examplesFor("train", manifest, FRESH_STATE, examples, test).examples, manifest);
  }

  /** Answer `task`. A fault in a component or the data is reported, not thrown. An aborted task costs nothing. */
  async run(
    task: Task,
    weights: Tensors,
    examples: Batch,
    state: DeviceState,
    options: RunOptions,
  ): Promise<TaskResult> {
    const { ticket, kind } = task;
    const unanswered = { tensors: new Map(), state };
    const ledger = this.#budget ? this.#budget.charge(state.ledger, options.updates ?? 0) : state.ledger;
    // Metrics have no noise, and a host that chooses the weights could read the data off them.
    const isForbidden = kind !== "train" && !this.sends.metrics;
    if (isForbidden || !ledger) return { ...unanswered, report: { ticket, outcome: "declined" } };

    const model = new ModelWithLocalTensors(this.#model, state);
    const selection = examplesFor(kind, model.manifest, state, examples, options.test);
    const context = this.#contextFor(task, model, selection.examples, options);
    const heldBack = () => {
      const held = examplesFor("evaluate", model.manifest, state, examples, options.test).examples;
      return this.#contextFor({ ...task, kind: "evaluate" }, model, held, { signal: options.signal });
    };
    try {
      const result = await (kind === "train"
        ? this.#train(weights, model, { ...state, ledger }, context, heldBack)
        : this.#evaluate(weights, state, context));
      stopIfAborted(options.signal);
      return { ...result, state: selection.keptIn(result.state) };
    } catch (error) {
      if (options.signal.aborted) return { ...unanswered, report: { ticket, outcome: "aborted" } };
      if (this.#budget) throw error; // Only the noise itself can have failed, and without it nothing may leave.
      const failure = failureOf(error);
      const cause = this.sends.failureCause && { error: failure.cause };
      return { ...unanswered, report: { ticket, outcome: "failed", ...cause }, failure };
    }
  }

  /** Return the model's output for rows that have no label, after the trainer's `pre` transforms. */
  async predict(weights: Tensors, features: Tensors, state: DeviceState): Promise<Tensor> {
    const { labels, evaluate, summarised } = this.#model.manifest;
    if (summarised) {
      throw new ConfigError("This job gives no prediction, to save memory. Run the job's exported or promoted model.");
    }
    if (!evaluate.stages.some(({ outputs }) => outputs.some(({ role }) => role === "prediction"))) {
      throw new ConfigError("This job's objective gives no prediction. Run the job's exported or promoted model.");
    }
    const size = [...features.values()][0]?.shape[0] ?? 0;
    for (const [name, { shape }] of features) {
      if (shape[0] !== size) throw new DataError(`"${name}" has ${shape[0]} rows, and the first feature has ${size}.`);
    }
    const lengths = lengthsIn(evaluate, ({ role, name }) => (role === "feature" ? features.get(name) : undefined));
    const blank = (label: Label) => {
      const length = label.length && (lengths.get(label.length) ?? leastLength(label, this.#model.manifest));
      const shape = length ? [size, length, ...label.shape.slice(1)] : [size, ...label.shape];
      return tensorOf(label.dtype, shape, new Float32Array(sizeOf(shape)));
    };
    const examples = batchOf(features, new Map(Object.entries(labels).map(([name, label]) => [name, blank(label)])));
    const task: Task = { ticket: "", kind: "evaluate", version: 0, lr: 0 };
    const model = new ModelWithLocalTensors(this.#model, state);
    const context = this.#contextFor(task, model, examples, { signal: new AbortController().signal });
    const outputs: Tensor[] = [];
    for (const batch of batches(examples, evaluate.max_batch)) {
      outputs.push((await model.evaluate(weights, await this.#trainer.prepare(batch, context))).predictions);
    }
    const [first, ...rest] = outputs;
    if (!first) throw new DataError("There are no rows to predict for. Give one or more.");
    return concatenate([first, ...rest]);
  }

  async #train(
    weights: Tensors,
    model: ModelWithLocalTensors,
    state: DeviceState,
    context: Context,
    heldBack: () => Context,
  ): Promise<TaskResult> {
    const feedback = new ErrorFeedback(this.#codec, model.manifest, this.#release.bound);
    const train = async () => {
      const terms = model.manifest.private_scores;
      const scores = terms && (await this.#privateScores(terms, weights, heldBack()));
      const output = await this.#execute(weights, context);
      model.finish();
      return feedback.correct(terms && scores ? this.#release.withScores(output, scores, terms.share) : output, state);
    };
    const result = this.#budget
      ? await this.#release.run(train, context)
      : await this.#releaseOpenly(await train(), ({ tensors }) => admit(model.manifest, tensors), context);
    // The encoding comes last, so it sees nothing that could not have left as it was.
    const sent = this.#codec.encode(result.tensors, context.random);
    return { ...result, tensors: sent.parts, state: model.keptIn(feedback.remember(sent, state)) };
  }

  /** Score the weights that training starts from. A failure can depend on the data, so it only gives zeros. */
  async #privateScores(terms: PrivateScores, weights: Tensors, context: Context): Promise<number[]> {
    const output = await this.#execute(weights, context).catch(() => stopIfAborted(context.signal));
    return scoreVector(terms, output?.totals, rowsOf(context.examples));
  }

  async #evaluate(weights: Tensors, state: DeviceState, context: Context): Promise<TaskResult> {
    const output = await this.#execute(weights, context);
    return { ...(await this.#releaseOpenly(output, (last) => admitTotals(this.#totals, last), context)), state };
  }

  /** Pass an executor's output through the out filters and `gate`, in a job without privacy. */
  async #releaseOpenly<Sent>(output: Payload, gate: (output: Payload) => Sent, context: Context) {
    // A filter that builds a new payload and forgets the count should not change the update's weight.
    const { examples = output.examples, ...filtered } = await applyFilters(this.#outFilters, output, context);
    const tensors = gate(filtered);
    const report = openReport(context.task.ticket, this.sends.exampleCount ? { ...filtered, examples } : {});
    return { report, tensors };
  }

  async #execute(weights: Tensors, context: Context): Promise<Payload> {
    const { kind, lr } = context.task;
    const received = await applyFilters(this.#inFilters, { tensors: weights, lr }, context);
    if (kind === "train") await context.emit({ type: "before_train" });
    stopIfAborted(context.signal);
    const output = checked(await this.#executors[kind]?.execute(received, context));
    if (kind === "train") await context.emit({ type: "after_train", output });
    return output;
  }

  #contextFor(task: Task, model: Model, examples: Batch, { signal, onProgress }: RunOptions): Context {
    let yielded = performance.now();
    const context: Context = {
      task,
      model,
      examples,
      random: Math.random,
      signal,
      emit: async (event) => {
        for (const handler of this.#handlers) await handler.handleEvent(event, context);
      },
      advance: async (done, total) => {
        onProgress?.(done, total);
        // A WebAssembly session resolves its promises at once, which would leave messages and timers unheard.
        if (performance.now() - yielded >= YIELD_EVERY_MS) {
          await new Promise((resolve) => setTimeout(resolve));
          yielded = performance.now();
        }
        stopIfAborted(signal);
      },
    };
    return context;
  }
}

/** Throw if there is nothing to learn from, so that an update would be noise alone. */
function requireSignal(examples: Batch, manifest: Manifest): void {
  const idle = nothingToLearn(examples, manifest);
  if (idle) throw new DataError(`An update would spend this device's privacy budget on noise alone: ${idle.text}.`);
}

/** Throw at a value that the step could not take. The manifest's ranges hold only for what no transform has changed. */
function requireFit(stored: Batch, prepared: Batch, manifest: Manifest): void {
  const tensorIn = (batch: Batch, role: string, name: string) =>
    (role === "label" ? labelsOf(batch, manifest) : batch.features).get(name);
  for (const slot of inputsOf(manifest.train)) {
    const { role, name } = slot;
    if (role !== "label" && role !== "feature") continue;
    const values = numbersOf(fitted(tensorIn(prepared, role, name), slot, rowsOf(prepared)));
    const demand = (wanted: string, isRight: (value: number) => boolean) => {
      const wrong = values.find((value) => !isRight(value));
      if (wrong === undefined) return;
      throw new DataError(`The ${role} "${name}" holds ${wrong}, which is not ${wanted}. Correct it.`);
    };
    demand("a finite number", Number.isFinite);
    if (tensorIn(prepared, role, name) !== tensorIn(stored, role, name)) continue;
    const label = role === "label" ? manifest.labels[name] : undefined;
    const limit = label ? label.kind === "index" && label.class_count : manifest.features[name]?.limit;
    const ignored = label?.ignore_index;
    if (limit)
      demand(
        `from 0 to ${limit - 1}`,
        (value) => value === ignored || value === label?.pad || (value >= 0 && value < limit),
      );
  }
}
