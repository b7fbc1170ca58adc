/** The rules by which a record's columns become a model's inputs, as a bundle states them. */

import * as z from "zod/mini";

const MAX_WIDTH = 20_000;
/** How many places each part of a date has. The year is an amount. */
const PLACES = { year: undefined, month: 13, day: 32, weekday: 8, hour: 25 };

/** The amount that a `cell` rule gives a cell with no number. Any other is clamped to half of this size. */
export const NO_AMOUNT = -(2 ** 127);

const column = z.string();
const DateFormat = z.enum(["ymd", "dmy", "mdy", "seconds", "milliseconds"]);
export type DateFormat = z.infer<typeof DateFormat>;

/** A column of times, and how they are written. */
export const TimeColumn = z.strictObject({ column, format: DateFormat });
export type TimeColumn = z.infer<typeof TimeColumn>;

const Rule = z.discriminatedUnion("type", [
  z.strictObject({
    type: z.literal("number"),
    column,
    fill: z.optional(z.number()),
    clip: z.optional(z.tuple([z.number(), z.number()])),
    log: z.boolean(),
    mean: z.number(),
    std: z.number().check(z.positive()),
  }),
  z.strictObject({ type: z.literal("category"), column, values: z.array(z.string()) }),
  z.strictObject({ type: z.literal("hash"), column, buckets: z.int().check(z.gte(2)) }),
  z.strictObject({ type: z.literal("cell"), column, bytes: z.int().check(z.gte(0), z.lte(256)) }),
  z.extend(TimeColumn, {
    type: z.literal("date"),
    parts: z.array(z.enum(["year", "month", "day", "weekday", "hour"])),
  }),
]);
export type Rule = z.infer<typeof Rule>;

const Rules = z.strictObject({ dtype: z.enum(["float32", "int64"]), rules: z.array(Rule).check(z.minLength(1)) });
export type Encoding = z.infer<typeof Rules>;

/** How one input is made: what its rules give, side by side. In a float32 input, a place is a one-hot vector. */
export const Encoding = Rules.check(z.refine((encoding) => widthOf(encoding) <= MAX_WIDTH, "it is too wide"));

/** The encoding of each input, by name, as an exported model has it. */
export const Encodings = z.record(z.string(), Encoding);
export type Encodings = z.infer<typeof Encodings>;

/** Return, for each value that a rule gives, how many places it has, or undefined if it is an amount. */
export function placesOf(rule: Rule): (number | undefined)[] {
  if (rule.type === "cell") return new Array(3 + rule.bytes).fill(undefined);
  if (rule.type === "date") return rule.parts.map((part) => PLACES[part]);
  return [rule.type === "category" ? 1 + rule.values.length : rule.type === "hash" ? rule.buckets : undefined];
}

export const widthOf = ({ dtype, rules }: Encoding): number =>
  rules.flatMap(placesOf).reduce<number>((width, places = 1) => width + (dtype === "int64" ? 1 : places), 0);

export const columnsIn = (encoding: Encoding | undefined): string[] => encoding?.rules.map((rule) => rule.column) ?? [];

/** Return the encoding of each of a job's features that has one. */
export const encodingsOf = ({ features }: { features: Record<string, { encoding?: Encoding }> }): Encodings =>
  Object.fromEntries(Object.entries(features).flatMap(([name, { encoding }]) => (encoding ? [[name, encoding]] : [])));
