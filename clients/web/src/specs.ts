/** The parts of a manifest that describe a model's inputs, labels, weights and metrics. */

import * as z from "zod/mini";
import { Encoding } from "./columns.ts";
import { type Batch, labelsOf, numbersOf } from "./tensors.ts";

export const nonNegativeInt = z.int().check(z.nonnegative());
export const positiveInt = z.int().check(z.positive());
export const names = z.array(z.string());
export const dtype = z.enum(["float32", "int64", "bool"]);
export const orNull = <T extends z.ZodMiniType>(type: T) => z._default(z.nullable(type), null);

/** Make a check that fails with the sentence that `faultIn` gives, if it gives one. */
export const faultless = <T>(faultIn: (value: T) => string | undefined) =>
  z.superRefine<T>((value, context) => {
    const message = faultIn(value);
    if (message) context.addIssue({ code: "custom", message: message.slice(0, 200) });
  });

/** The keys of a feature or a label that is a sequence. The first axis of its shape is then the longest length. */
const sequence = {
  /** The value that fills out a shorter example. */
  pad: z.optional(z.number()),
  /** The name of that axis's free length. Without one, every batch is padded to the longest length. */
  length: z.optional(z.string()),
};

/** One input of the model as a device stores it: per example, and before any transform. */
export const Feature = z.strictObject({
  shape: z.array(positiveInt),
  dtype: z._default(dtype, "float32"),
  /** The columns of a table that are stacked, in this order, to make the feature. */
  columns: orNull(names),
  /** The rules that make the feature from a record's raw columns. */
  encoding: z.optional(Encoding),
  /** For a feature that indexes an embedding, the bound that every value must be below. */
  limit: orNull(positiveInt),
  /** Where the self-test's values lie, for a model that cannot take the usual ones. The elements take them in turn. */
  trial_ranges: z.optional(z.array(z.tuple([z.number(), z.number()]))),
  ...sequence,
  /** The sequence whose length in each example this feature is. The device makes the feature. */
  length_of: z.optional(z.string()),
  /** The sequence whose real places this feature marks with 1. The device makes it too. */
  mask_of: z.optional(z.string()),
});

export type Feature = z.infer<typeof Feature>;

/** Name the sequence from which a device makes a feature, unless the data holds the feature. */
export const madeFrom = (feature: Feature): string | undefined => feature.length_of ?? feature.mask_of;

/** A label as a device stores it: per example, and before any transform. */
export const Label = z.strictObject({
  shape: z.array(nonNegativeInt),
  dtype,
  kind: z.enum(["index", "distribution", "binary", "value"]),
  class_count: orNull(positiveInt),
  /** The columns that are stacked, in this order, to make the label. By default it is stored under its own name. */
  columns: z.optional(names),
  /** The text of each class number, where labels are text. */
  classes: orNull(names),
  /** The axis of the batched predictions that runs over the classes. */
  class_axis: z._default(z.int(), 1),
  ignore_index: orNull(z.int()),
  threshold: z._default(z.number(), 0.5),
  /** The shift is 1 if the scores at each place are for the next place's label, as a language model's are. */
  shift: z.optional(z.literal([0, 1])),
  /** Where the self-test's labels lie, for a loss that cannot take the usual ones. */
  trial_range: z.optional(z.tuple([z.number(), z.number()])),
  ...sequence,
});

export type Label = z.infer<typeof Label>;

type Labelled = { readonly labels: Readonly<Record<string, Label>> };

/** Name the arrays or columns that hold a job's labels. */
export const storedNames = (labels: Labelled["labels"]): string[] =>
  Object.entries(labels).flatMap(([name, { columns }]) => columns ?? [name]);

/** Whether a batch has anything to learn from. It has, unless there are labels and the loss ignores all their values. */
export function hasTargets(batch: Batch, job: Labelled): boolean {
  const labels = [...labelsOf(batch, job)];
  const counts = (name: string) => (value: number) => value !== job.labels[name]?.ignore_index;
  return labels.length === 0 || labels.some(([name, label]) => numbersOf(label).some(counts(name)));
}

/** Say why a batch has no targets. */
export function noTargets({ labels }: Labelled): string {
  const ignored = new Set(Object.values(labels).map(({ ignore_index }) => ignore_index));
  return `every label is ${[...ignored].join(" or ")}, which the loss ignores`;
}

/** One tensor of the model, under its `state_dict` name. */
export const Weight = z.strictObject({
  name: z.string(),
  shape: z.array(nonNegativeInt),
  dtype,
  kind: z.enum(["shared", "buffer", "frozen"]),
  aliases: z._default(names, []),
  non_negative: z._default(z.boolean(), false),
  /** Whether each device trains its own copy of the tensor, and never sends it. */
  local: z.optional(z.boolean()),
  /** Whether it is an embedding table, of which only the rows that have changed need travel. */
  by_row: z.optional(z.boolean()),
  /** The narrow type of a frozen tensor that is stored in parts, which only the programs read. */
  stored_as: z.optional(z.string()),
  group: z.optional(positiveInt),
});

export type Weight = z.infer<typeof Weight>;

/** A metric that the job lists. */
export const MetricSpec = z.strictObject({
  /** A built-in metric, or one that an app registers as `Metric.<type>`. */
  type: z.string(),
  /** The metric's key among the scores. */
  name: z.string(),
  args: z._default(z.record(z.string(), z.unknown()), {}),
});
export type MetricSpec = z.infer<typeof MetricSpec>;

/** Whether the host sends the tensor with each version. */
export const isDownloaded = (weight: Weight): boolean => weight.kind !== "frozen" && !weight.local;

/** Whether a device's update holds the tensor. */
export const isUploaded = (weight: Weight): boolean => isDownloaded(weight) && weight.dtype === "float32";
