/** `Executor.Tally`, which answers an analysis. Its counts leave as any update does: clipped, and then noised. */

import * as z from "zod/mini";
import { NO_AMOUNT } from "../columns.ts";
import { ConfigError } from "../errors.ts";
import type { Context, Executor, Payload } from "../interfaces.ts";
import { nonNegativeInt, positiveInt } from "../specs.ts";
import { numbersOf, rowsOf } from "../tensors.ts";

const MAX_COUNTS = 2 ** 22;
const NIBBLES = 16;

const numbers = z.array(z.number());
const common = { at: nonNegativeInt, weight: z.number(), most: z.optional(positiveInt) };
const Question = z.discriminatedUnion("type", [
  z.strictObject({ ...common, type: z.enum(["bins", "size"]), edges: numbers }),
  z.strictObject({ ...common, type: z.literal("moments"), bounds: z.tuple([z.number(), z.number()]) }),
  z.strictObject({ ...common, type: z.literal("buckets"), buckets: positiveInt }),
  z.strictObject({ ...common, type: z.literal("values"), hashes: numbers }),
  z.strictObject({
    ...common,
    type: z.literal("spelling"),
    buckets: positiveInt,
    wanted: numbers,
    gains: numbers,
    bytes: positiveInt,
  }),
]);
type Question = z.infer<typeof Question>;

export class Tally implements Executor {
  readonly #questions: readonly Question[];

  constructor(args: unknown) {
    const questions = z.strictObject({ questions: z.array(Question) }).safeParse(args).data?.questions;
    if (!questions || questions.reduce((sum, each) => sum + sizeOf(each), 0) > MAX_COUNTS) {
      throw new ConfigError("`questions` cannot be read, or ask for too many counts; upgrade this device");
    }
    this.#questions = questions;
  }

  async execute(_: Payload, { examples, advance }: Pick<Context, "examples" | "advance">): Promise<Payload> {
    const [cells] = examples.features.values();
    const [values, rows] = [cells ? numbersOf(cells) : [], rowsOf(examples)];
    const data = new Float32Array(this.#questions.reduce((sum, each) => sum + sizeOf(each), 0));
    let start = 0;
    for (const [index, question] of this.#questions.entries()) {
      const counts = count(question, rows, (row, after = 0) =>
        Number(values[(row * values.length) / rows + question.at + after]),
      );
      const { most, weight } = question;
      const bounded = counts.map((each) => (most ? each / Math.max(rows, most) : Math.min(each, 1)));
      const scale = weight / Math.max(Math.sqrt(bounded.reduce((sum, each) => sum + each * each, 0)), 1);
      data.set(
        bounded.map((each) => each * scale),
        start,
      );
      start += counts.length;
      await advance(index + 1, this.#questions.length);
    }
    return { tensors: new Map([["counts", { dtype: "float32", shape: [data.length], data }]]) };
  }
}

function sizeOf(question: Question): number {
  switch (question.type) {
    case "moments":
      return 2;
    case "buckets":
      return question.buckets;
    case "values":
      return question.hashes.length + 1;
    case "spelling":
      return question.wanted.length * question.bytes * 2 * NIBBLES;
    default:
      return question.edges.length + 1;
  }
}

/** `read` gives a record's number at the question's place, or so many places after that. */
function count(question: Question, rows: number, read: (row: number, after?: number) => number): Float64Array {
  const counts = new Float64Array(sizeOf(question));
  const add = (place: number, amount = 1) => {
    counts[place] = Number(counts[place]) + amount;
  };
  const binOf = (edges: number[], value: number) => edges.findLastIndex((edge) => edge <= value) + 1;
  for (let row = 0; row < rows; row++) {
    const value = read(row);
    if (question.type === "bins") add(binOf(question.edges, value));
    else if (question.type === "size") counts[binOf(question.edges, rows)] = 1;
    else if (question.type === "buckets") add(value % question.buckets);
    else if (question.type === "values") add(question.hashes.indexOf(value) + 1);
    else if (question.type === "moments" && value !== NO_AMOUNT) {
      const [low, high] = question.bounds;
      const centred = (2 * (Math.min(Math.max(value, low), high) - low)) / (high - low) - 1;
      add(0, centred / Math.SQRT2);
      add(1, (2 * centred * centred - 1) / Math.SQRT2);
    } else if (question.type === "spelling") {
      const slot = question.wanted.indexOf(value % question.buckets);
      for (let at = 0; slot >= 0 && at < question.bytes && (at === 0 || read(row, at)); at++) {
        const [byte, first] = [read(row, at + 1), (slot * question.bytes + at) * 2 * NIBBLES];
        for (const place of [byte >> 4, NIBBLES + (byte & 15)]) counts[first + place] = Number(question.gains[slot]);
      }
    }
  }
  return counts;
}
