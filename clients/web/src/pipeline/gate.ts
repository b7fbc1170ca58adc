/** The gate between a task and the network. It builds the answer from what is allowed, and drops the rest. */

import type { Manifest } from "../bundle/manifest.ts";
import { BadOutput, TaskFailed } from "../failures.ts";
import type { Payload } from "../interfaces.ts";
import { SCORES, sizeOfScores } from "../privacy/scores.ts";
import type { Report } from "../protocol/messages.ts";
import type { Parts } from "../safetensors.ts";
import { isUploaded } from "../specs.ts";
import { numbersOf, type Shape, sameShape, sizeOf, type Tensors } from "../tensors.ts";

const MAX_STATS = 64;
const MAX_STAT_NAME = 64;

/** What leaves the device beside its update, under the built-in components. */
export interface Disclosure {
  /** The names of the buffers that travel in the update. The model fills these from the examples. */
  readonly buffers: readonly string[];
  /** The names of the embedding tables of which the update shows the rows that the examples look up. */
  readonly tables: readonly string[];
  /** In an analysis, the columns whose values the update counts, and can spell out. */
  readonly counted: readonly string[];
  /** The names of the scores that travel in the update, and are protected as it is. */
  readonly scores: readonly string[];
  readonly exampleCount: boolean;
  /** The names of the statistics of training that leave without noise. */
  readonly stats: readonly string[];
  /** The names of the statistics that the device noises, within the job's budget. */
  readonly noisedStats: readonly string[];
  /** Whether the loss and accuracy on the device's examples leave, when the host asks for them. */
  readonly metrics: boolean;
  /** The names of the metrics whose totals go with those scores. */
  readonly totals: readonly string[];
  /** Whether the totals say how many of the scored examples are of each class. */
  readonly classCounts: boolean;
  /** Whether a failed task reports which of a few fixed causes it had. The error's own text never leaves. */
  readonly failureCause: boolean;
}

/** Return exactly the manifest's uploaded tensors, as finite float32, or throw. */
export function admit(manifest: Manifest, update: Tensors): Tensors {
  return uploaded(manifest, (name, shape) => {
    const tensor = update.get(name);
    if (!tensor) throw new BadOutput(`the update has no ${name}; give zeros for a tensor that should not move`);
    if (!sameShape(tensor.shape, shape) || tensor.data.length !== sizeOf(shape)) {
      throw new BadOutput(
        `the update of ${name} has ${tensor.data.length} values as [${tensor.shape}], not [${shape}]`,
      );
    }
    const data = new Float32Array(numbersOf(tensor));
    if (!data.every(Number.isFinite)) {
      throw new TaskFailed("diverged", `the update of ${name} holds NaN or infinity; a lower learning rate may help`);
    }
    return data;
  });
}

/** Return exactly the totals of the job's metrics, or throw. They may be NaN, which tells the host about the model. */
export function admitTotals(sizes: ReadonlyMap<string, number>, { totals }: Payload): Parts {
  return new Map(
    Array.from(sizes, ([name, size]) => {
      const data = Float64Array.from(totals?.get(name) ?? []);
      if (data.length === size) return [name, { dtype: "float64", shape: [size], data }];
      throw new BadOutput(`the evaluation should have the ${size} totals of ${name}; pass the payload's \`totals\` on`);
    }),
  );
}

export const noUpdate = (manifest: Manifest): Tensors =>
  uploaded(manifest, (_, shape) => new Float32Array(sizeOf(shape)));

/** Make the report of a task without privacy, with its count of examples and its finite statistics. */
export function openReport(ticket: string, { examples = null, stats }: Partial<Payload>): Report {
  if (examples !== null && !(Number.isSafeInteger(examples) && examples >= 0)) {
    throw new BadOutput(`the example count is ${examples}, not a whole number`);
  }
  const finite = Object.entries(stats ?? {}).filter(([, value]) => Number.isFinite(value));
  if (finite.length > MAX_STATS || finite.some(([name]) => name.length > MAX_STAT_NAME)) {
    throw new BadOutput(`the limit is ${MAX_STATS} statistics, with names of up to ${MAX_STAT_NAME} characters`);
  }
  return {
    ticket,
    outcome: "done",
    ...(finite.length > 0 && { stats: Object.fromEntries(finite) }),
    ...(examples !== null && { examples }),
  };
}

function uploaded(manifest: Manifest, fill: (name: string, shape: Shape) => Float32Array): Tensors {
  const scores = manifest.private_scores ? [{ name: SCORES, shape: [sizeOfScores(manifest.private_scores)] }] : [];
  const weights = [...manifest.weights.filter(isUploaded), ...scores];
  return new Map(weights.map(({ name, shape }) => [name, { dtype: "float32", shape, data: fill(name, shape) }]));
}
