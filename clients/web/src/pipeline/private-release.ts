/**
 * The way out for an update under any kind of privacy, and the budget that pays for it.
 *
 * Whether training fails can depend on the data. So whatever goes wrong, an update leaves, clipped and noised like any
 * other, in an ordinary reply. Nothing goes beside it without noise: no count, no statistic and no cause of failure.
 */

import type { TrainConfig } from "../components/builder.ts";
import { privateLossOf } from "../components/stats.ts";
import { ConfigError } from "../errors.ts";
import { applyFilters, type Failure, failureOf, stopIfAborted } from "../failures.ts";
import type { Context, Filter, Payload } from "../interfaces.ts";
import type { Guarantee } from "../privacy/guarantee.ts";
import { epsilonSpent, type Ledger } from "../privacy/ledger.ts";
import { DPFilter, isDPFilter, LocalDP } from "../privacy/local.ts";
import { clip, clipNormBeside, type PrivateLoss, releaseLoss } from "../privacy/mechanism.ts";
import { admitJob, admitToPopulation, type Policy, releasesAllowed } from "../privacy/policy.ts";
import { clipWithScores, SCORES } from "../privacy/scores.ts";
import type { Report } from "../protocol/messages.ts";
import { mapTensors, numbersOf, type Tensors, tensorOf } from "../tensors.ts";
import { admit, noUpdate } from "./gate.ts";

/** Throw if the config cannot keep the guarantee. A device checks for itself, since the host wrote the bundle. */
export function checkConfig(config: TrainConfig, guarantee: Guarantee | null): void {
  for (const [name, component] of config.components) {
    if (isDPFilter(component) && !config.outFilters.includes(component)) {
      throw new ConfigError(
        `component "${name}" (Filter.DP) is not in \`out_filters\`, so updates would leave unprotected; list it there`,
      );
    }
  }
  const filters = config.outFilters.filter(isDPFilter).length;
  if (filters > 1) {
    throw new ConfigError("out_filters: has Filter.DP more than once, and a job has one budget; keep one");
  }
  if (filters && guarantee) {
    throw new ConfigError("out_filters: Filter.DP cannot go with a privacy section; remove one of the two");
  }
  if (privateLossOf(config) && !filters && !guarantee) {
    throw new ConfigError(
      "Handler.StatsKeeper: `private` takes a share of the budget of Filter.DP, or of a privacy section; " +
        "use one of those, or remove the component to send no statistics",
    );
  }
}

/** Runs the out filters, and the clipping and noise that a job's guarantee asks for. */
export class PrivateRelease {
  /** The guarantee of each noise that the device adds. */
  readonly localGuarantees: readonly LocalDP[];
  readonly loss: (PrivateLoss & { readonly noiseMultiplier: number }) | null;
  /** The least norm to which a whole update is clipped, or Infinity. */
  readonly bound: number;
  readonly #configFilters: readonly Filter[];
  readonly #appFilters: readonly Filter[];
  readonly #mechanisms: readonly DPFilter[];
  /** The norm to clip to after every filter, if the host adds the noise. */
  readonly #clipNorm: number | null;
  /** The first failure of each task, since any others follow from it. */
  readonly #failures = new WeakMap<Context, Failure>();
  #hasWarned = false;

  constructor(guarantee: Guarantee | null, config: TrainConfig, appFilters: readonly Filter[]) {
    this.#configFilters =
      guarantee instanceof LocalDP ? [...config.outFilters, new DPFilter(guarantee)] : config.outFilters;
    this.#appFilters = appFilters;
    this.#mechanisms = [...this.#configFilters, ...appFilters].filter(isDPFilter);
    this.localGuarantees = this.#mechanisms.map((filter) => filter.guarantee);
    this.#clipNorm = guarantee?.trustsHost ? guarantee.terms.clipNorm : null;
    this.bound = Math.min(this.#clipNorm ?? Infinity, ...this.localGuarantees.map(({ terms }) => terms.clipNorm));
    // The charge for an app's own noise would not cover a loss that is noised on the job's terms.
    const loss = appFilters.some(isDPFilter) ? null : privateLossOf(config);
    const noiseMultiplier = (guarantee ?? this.localGuarantees[0])?.terms.noiseMultiplier;
    this.loss = loss && noiseMultiplier ? { ...loss, noiseMultiplier } : null;
  }

  /** Return an update with the device's scores, which fill their `share` of the norm. */
  withScores(output: Payload, vector: number[], share: number): Payload {
    const scale = clipNormBeside(this.loss, this.bound) * Math.sqrt(share);
    const scores = tensorOf(
      "float32",
      [vector.length],
      vector.map((value) => value * scale),
    );
    return { ...output, tensors: new Map([...output.tensors, [SCORES, scores]]) };
  }

  /** Run `train` and the filters, and return all that may leave. */
  async run(
    train: () => Promise<Payload>,
    context: Context,
  ): Promise<{ report: Report; tensors: Tensors; failure?: Failure }> {
    const [{ loss }, clipNorm] = [this, this.#clipNorm];
    const output = await this.#passFilters(await train().catch((error) => this.#zerosAfter(error, context)), context);
    const tensors = clipNorm ? this.#clipped(output.tensors, clipNorm, context) : output.tensors;
    const report = { ticket: context.task.ticket, outcome: "done" } as const;
    const failure = this.#failures.get(context);
    if (!loss) return { report, tensors, failure };
    // A missing loss is sent as 0, since its absence would reveal a failure.
    const measured = output.stats?.loss ?? 0;
    const stats = { loss: releaseLoss(loss, Number.isFinite(measured) ? measured : 0, loss.noiseMultiplier) };
    return { report: { ...report, stats }, tensors, failure };
  }

  /** Apply the config's filters and then the app's. The tensors of the result have passed the gate. */
  async #passFilters(output: Payload, context: Context): Promise<Payload> {
    const orZeros = (error: unknown) => this.#zerosAfter(error, context, output);
    let isNoised = false;
    for (const filter of this.#configFilters) {
      if (isNoised) output = await this.#afterNoise(filter, output, context);
      else if (isDPFilter(filter)) [output, isNoised] = [this.#noise(filter, output, context), true];
      else output = await applyFilters([filter], output, context).catch(orZeros);
    }
    try {
      for (const filter of this.#appFilters) {
        output = isDPFilter(filter)
          ? this.#noise(filter, output, context)
          : await applyFilters([filter], output, context);
      }
      return { ...output, tensors: admit(context.model.manifest, output.tensors) };
    } catch (error) {
      // The app's filter may be there to hold something back, so what it was given must not leave either.
      const zeros = this.#zerosAfter(error, context, this.#appFilters.length > 0 ? undefined : output);
      return this.#mechanisms.reduce((noised, each) => each.filter(noised), zeros);
    }
  }

  /** Add the noise, after the gate: a stray or missing tensor would change the clipping, or the shape of the reply. */
  #noise(mechanism: DPFilter, output: Payload, context: Context): Payload {
    try {
      output = { ...output, tensors: admit(context.model.manifest, output.tensors) };
    } catch (error) {
      output = this.#zerosAfter(error, context, output);
    }
    if (!this.loss && !context.model.manifest.private_scores) return mechanism.filter(output);
    const tensors = this.#clipped(output.tensors, mechanism.guarantee.terms.clipNorm, context);
    return mechanism.filter({ ...output, tensors });
  }

  /** Clip an update, and any scores in it, each to its share of the norm. */
  #clipped(update: Tensors, clipNorm: number, { model }: Context): Tensors {
    const [room, scores] = [clipNormBeside(this.loss, clipNorm), model.manifest.private_scores];
    return clip(scores ? clipWithScores(scores, update, room) : update, room);
  }

  /** Run a config's filter that comes after the noise. It gets a copy, and what it does to the tensors is dropped. */
  async #afterNoise(filter: Filter, noised: Payload, context: Context): Promise<Payload> {
    const copy = mapTensors(noised.tensors, (tensor) => tensorOf(tensor.dtype, [...tensor.shape], numbersOf(tensor)));
    try {
      return { ...(await applyFilters([filter], { ...noised, tensors: copy }, context)), tensors: noised.tensors };
    } catch (error) {
      stopIfAborted(context.signal);
      if (!this.#hasWarned) console.warn("A filter failed after Filter.DP, and was passed over:", error);
      this.#hasWarned = true;
      return noised;
    }
  }

  #zerosAfter(error: unknown, context: Context, kept?: Payload): Payload {
    stopIfAborted(context.signal); // An abort is no failure, and nothing leaves after one.
    if (!this.#failures.has(context)) this.#failures.set(context, failureOf(error));
    return { ...kept, tensors: noUpdate(context.model.manifest) };
  }
}

/** The privacy that a device has spent, as an app shows it. */
export interface Spending {
  /** The ε that the storage has ever spent, in any job. One answer that left with no ε makes it Infinity. */
  readonly epsilon: number;
  /** The ε that counts against this job's budget: that of all local releases under `local`, or else this job's. */
  readonly counted: number;
  readonly delta: number;
  readonly releasesLeft: number;
}

/**
 * Whether a device can afford another update, by the job's guarantee, the app's own filters, the owner's policy and
 * a population's floors. `updates` counts the device's updates that the job's host has accepted.
 */
export class DeviceBudget {
  /** The guarantee that each update is charged under. */
  readonly guarantee: Guarantee;
  readonly #limits: readonly Guarantee[];
  readonly #policies: readonly Policy[];

  /**
   * Return the budget, or null if updates have no privacy. Throw an `EdgeError` if the policy demands more. `local` has
   * the guarantee of each noise that the device adds itself. If there is any, the host need not be trusted.
   */
  static of(
    job: Guarantee | null,
    local: readonly Guarantee[],
    policy: Policy,
    floors: readonly Policy[] = [],
  ): DeviceBudget | null {
    const limits = local.length > 0 || !job ? local : [job];
    const budget = limits.length > 0 ? new DeviceBudget(limits, [policy, ...floors]) : null;
    for (const floor of floors) admitToPopulation(floor, budget?.guarantee ?? null);
    admitJob(policy, budget?.guarantee ?? null);
    return budget;
  }

  private constructor(limits: readonly Guarantee[], policies: readonly Policy[]) {
    // An update that passes through several mechanisms is at least as private as the noisiest makes it.
    this.guarantee = limits.reduce((noisiest, other) => (other.cost < noisiest.cost ? other : noisiest));
    this.#limits = limits;
    this.#policies = policies;
  }

  /** Return the ledger after one more update, or null if that would overspend. */
  charge(ledger: Ledger, updates: number): Ledger | null {
    return this.#releasesLeft(ledger, updates) > 0 ? this.guarantee.charge(ledger) : null;
  }

  spending(ledger: Ledger, updates: number): Spending {
    const { delta } = this.guarantee.terms;
    return {
      epsilon: epsilonSpent(ledger, delta),
      counted: this.guarantee.epsilonCounted(ledger, updates),
      delta,
      releasesLeft: this.#releasesLeft(ledger, updates),
    };
  }

  #releasesLeft(ledger: Ledger, updates: number): number {
    const { cost } = this.guarantee;
    const allowed = this.#limits.map((limit) => limit.releasesLeft(ledger, updates, cost));
    return Math.min(...this.#policies.map((policy) => releasesAllowed(policy, ledger, cost)), ...allowed);
  }
}
