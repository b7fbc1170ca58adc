/**
 * The manifest, in which a bundle describes itself. The device specification defines each field.
 *
 * Every object is closed: a key that this release does not know may change what it should do, so it is never ignored.
 */

import * as z from "zod/mini";
import { TimeColumn } from "../columns.ts";
import { Compression } from "../compression.ts";
import { PrivacySection } from "../privacy/guarantee.ts";
import { PrivateScores } from "../privacy/scores.ts";
import { dtype, Feature, faultless, Label, MetricSpec, names, nonNegativeInt, positiveInt, Weight } from "../specs.ts";
import { ARRAYS, type Shape } from "../tensors.ts";
import { Plan } from "./plan.ts";

export const FORMAT_VERSION = 2;

export const Slot = z.strictObject({
  role: z.enum([
    "weight",
    "state",
    "feature",
    "label",
    "hyperparameter",
    "random",
    "activation",
    "loss",
    "prediction",
    "target",
    "rows",
  ]),
  name: z.string(),
  /** Each size is a number, `batch`, one of the program's `lengths`, or `any`. */
  shape: z.array(z.union([nonNegativeInt, z.string()])),
  dtype,
  /** The value that a state input is filled with when a task starts. */
  initial: z._default(z.number(), 0),
  /** The weight of which this holds only the touched rows or, if it is an activation, the indices to look up. */
  table: z.optional(z.string()),
});

/** An output of `score`, which a device adds up over its batches. */
const Total = z.extend(Slot, {
  role: z.literal("total"),
  shape: z.tuple([nonNegativeInt]),
  dtype: z.enum(["int64", "float32", "float64"]),
});

/** A part of a frozen weight that is stored narrow. */
const Narrow = z.extend(Slot, { role: z.literal("weight"), dtype: z.enum(["float16", "int16", "int8", "uint8"]) });

const Stage = z.strictObject({
  /** The stage's file in the bundle, for each engine. */
  files: z.record(z.string(), z.string()),
  inputs: z.array(z.discriminatedUnion("dtype", [Slot, Narrow])),
  outputs: z.array(z.discriminatedUnion("role", [Slot, Total])),
});

const Program = z.strictObject({
  stages: z.array(Stage).check(faultless(faultInStages)),
  min_batch: positiveInt,
  max_batch: positiveInt,
  /** The sizes that the program takes along each free length. */
  lengths: z.optional(z.record(z.string(), z.strictObject({ min: positiveInt, max: positiveInt }))),
  /** How many batches make a step. If it is over 1, the last stage is the optimizer's, which a call leaves out. */
  accumulation_steps: z.optional(positiveInt),
});

/** The values of which an attribute must be one, or a range of numbers. */
const Condition = z.union([
  z.array(z.union([z.string(), z.number(), z.boolean()])),
  z.strictObject({ min: z.optional(z.number()), max: z.optional(z.number()) }),
]);

const Eligibility = z.strictObject({
  min_examples: z.optional(positiveInt),
  attributes: z.optional(z.record(z.string(), Condition)),
});

export const Manifest = z.strictObject({
  format_version: z.literal(FORMAT_VERSION),
  name: z.string(),
  features: z.record(z.string(), Feature),
  labels: z.record(z.string(), Label),
  weights: z.array(Weight),
  train: Program.check(faultless(faultInAccumulation)),
  evaluate: Program,
  /** The program that turns a batch's evaluation into totals. It is absent unless devices are asked to evaluate. */
  score: z.optional(Program),
  plan: Plan,
  lr: z.number(),
  component_types: names,
  privacy: z.optional(PrivacySection),
  compression: z.optional(Compression),
  /** The share of examples that a device keeps out of training. It is absent unless devices evaluate or hold back. */
  holdout: z.optional(z.number().check(z.nonnegative(), z.lte(0.5))),
  /** What decides whether an example is held back. Bundles from the first release lack it, and hold back by row. */
  summarised: z.optional(z.boolean()),
  holdout_by: z.optional(z.enum(["row", "content", "time"])),
  /** The column that a holdout by time goes by. Without one, it goes by when a store got each example. */
  holdout_time: z.optional(TimeColumn),
  /** The metrics that devices score beside `loss` and `accuracy`. */
  metrics: z.optional(z.array(MetricSpec)),
  /** How scores travel in each update, if devices are asked to evaluate under privacy. */
  private_scores: z.optional(PrivateScores),
  eligibility: z.optional(Eligibility),
  /** What the job may use of each device. */
  device: z.optional(z.strictObject({ max_memory: z.optional(positiveInt), threads: z.optional(positiveInt) })),
  /** The peak resident bytes of a device's process, if the packager measured them. */
  memory: z.optional(positiveInt),
  operators: z._default(z.record(z.string(), z.record(z.string(), names)), {}),
  /** The Ed25519 public key, in hex. */
  signer: z.string(),
  /** The SHA-256 of every other file in the bundle, in hex. */
  files: z.record(z.string(), z.string()),
});

export type Manifest = z.infer<typeof Manifest>;
/** One input or output of a stage. */
export type Slot = z.infer<typeof Slot>;
/** Any input of a stage. */
export type InputSlot = Slot | z.infer<typeof Narrow>;
/** A pure function, compiled once for each engine with the same slots in the same order. */
export type Stage = z.infer<typeof Stage>;
/** Stages that one call runs in turn. */
export type Program = z.infer<typeof Program>;

/** Name a slot's value. Slots of the same role and name hold one value, in whichever stage they are. */
export const keyOf = ({ role, name }: { role: string; name: string }): string => `${role}.${name}`;

/** List a program's inputs but the narrow ones, each once, in the order in which the stages first read them. */
export const inputsOf = ({ stages }: Program): Slot[] => [
  ...new Map(
    stages.flatMap(({ inputs }) => inputs.flatMap((slot) => (isNarrow(slot) ? [] : [[keyOf(slot), slot] as const]))),
  ).values(),
];

/** The component type that answers an analysis. Such a job's stages have no files, and are never run. */
export const TALLY = "Executor.Tally";

/** List the programs that a device runs. */
export const programsOf = ({ train, evaluate, score, component_types }: Manifest): Program[] =>
  component_types.includes(TALLY) ? [] : [train, evaluate, ...(score ? [score] : [])];

export const stagesOf = (manifest: Manifest): Stage[] => programsOf(manifest).flatMap(({ stages }) => stages);

/** The size of each free length in one batch. */
export type Lengths = ReadonlyMap<string, number>;

export const isNarrow = (slot: InputSlot): slot is Exclude<InputSlot, Slot> => !(slot.dtype in ARRAYS);

/** Stands in a shape for a size that neither the rows nor the lengths decide. */
export const ANY_SIZE = -1;

export const shapeFor = (slot: InputSlot, rows: number, lengths?: Lengths): Shape =>
  slot.shape.map((size) =>
    typeof size === "number" ? size : size === "batch" ? rows : (lengths?.get(size) ?? ANY_SIZE),
  );

/** Return how far every batch of a sequence is padded, however short its examples are. */
export function leastLength({ shape, length }: Feature | Label, job: Partial<Manifest>): number {
  if (length === undefined) return shape[0] ?? 0;
  return Math.max(...[job.train, job.evaluate, job.score].map((program) => program?.lengths?.[length]?.min ?? 1));
}

function faultInAccumulation({ stages, accumulation_steps: steps = 1 }: Program): string | undefined {
  const slots = stages.slice(-1).flatMap(({ inputs, outputs }) => [...inputs, ...outputs]);
  const needsNoBatch = slots.every(({ role }) => ["weight", "state", "hyperparameter"].includes(role));
  if (steps === 1 || (stages.length > 1 && needsNoBatch)) return undefined;
  return "it accumulates, but does not end with a stage of the optimizer alone";
}

function faultInStages(stages: Stage[]): string | undefined {
  if (stages.length === 0) return "there is none";
  const engines = new Set(stages.map(({ files }) => Object.keys(files).sort().join()));
  if (engines.size > 1) return "they are not all for the same engines";
  const given = new Set<string>();
  for (const { inputs, outputs } of stages) {
    const unmade = inputs.find((slot) => slot.role === "activation" && !given.has(keyOf(slot)));
    if (unmade) return `no earlier stage gives the activation '${unmade.name}'`;
    for (const slot of outputs) given.add(keyOf(slot));
  }
  return undefined;
}
