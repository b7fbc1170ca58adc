/**
 * The encodings of an update and of a version's weights: float16, 8 bits and top-k.
 *
 * The shared weights are encoded end to end as one vector, into arrays whose sizes never depend on the values. Buffers
 * travel as they are: they are few, and a rounding error that is small beside one channel's variance can be all of
 * another's. An update's embedding tables are not rounded either, and travel as the rows that have changed.
 */

import * as z from "zod/mini";
import type { Random } from "./randomness.ts";
import type { Part, Parts } from "./safetensors.ts";
import { isDownloaded, isUploaded, type Weight } from "./specs.ts";
import { numbersOf, type Shape, sameShape, sizeOf, type Tensor, type Tensors, tensorOf } from "./tensors.ts";

export const UPLOADS = ["float16", "int8", "top_k"] as const;
export const DOWNLOADS = ["float16"] as const;

/** A job's `compression` section, as its bundle carries it. */
export const Compression = z
  .strictObject({
    upload: z.nullish(z.enum(UPLOADS)),
    /** For `top_k`, the share of the values that is sent. */
    fraction: z.nullish(z.number().check(z.positive(), z.lte(1))),
    download: z.nullish(z.enum(DOWNLOADS)),
  })
  .check(z.refine(({ upload, fraction }) => (upload === "top_k") === Boolean(fraction), "fraction goes with top_k"));
type Compression = z.infer<typeof Compression>;

interface Job {
  readonly weights: readonly Weight[];
  readonly compression?: Compression;
}

export interface Encoded {
  readonly parts: Parts;
  /** Under `top_k`, the places in the vector that were sent. */
  readonly indices?: Uint32Array;
}

/** Encodes a job's updates and decodes its weights. Where the job names no encoding, tensors pass unchanged. */
export class Codec {
  readonly settings: Compression;
  readonly #shared: { readonly name: string; readonly shape: Shape; readonly span: Vector["spans"][number] }[] = [];
  readonly #buffers: readonly Weight[];
  readonly #tables: readonly string[];
  #size = 0;

  constructor({ weights, compression = {} }: Job, direction: "up" | "down" = "up") {
    this.#tables = weights.filter(({ by_row }) => by_row && direction === "up").map(({ name }) => name);
    this.#buffers = weights.filter((weight) => isDownloaded(weight) && weight.kind === "buffer");
    for (const { name, shape } of weights.filter((weight) => isUploaded(weight) && weight.kind === "shared")) {
      if (this.#tables.includes(name)) continue;
      this.#shared.push({ name, shape, span: [this.#size, this.#size + sizeOf(shape)] });
      this.#size += sizeOf(shape);
    }
    this.settings = this.#size || !this.#tables.length ? compression : {};
  }

  /** Encode an update that has passed the gate. */
  encode(update: Tensors, random: Random): Encoded {
    const { upload, fraction } = this.settings;
    const plain = [...update]
      .filter(([name]) => !upload || !this.#shared.some((each) => each.name === name))
      .flatMap(([name, tensor]) => (this.#tables.includes(name) ? byRow(name, tensor) : [[name, tensor] as const]));
    if (!upload) return { parts: new Map(plain) };
    const vector = { values: this.join(update), spans: this.#shared.map(({ span }) => span) };
    const withPlain = (parts: Parts): Parts => new Map([...parts, ...plain]);
    switch (upload) {
      case "float16":
        return { parts: withPlain(encodeFloat16(vector)) };
      case "int8":
        return { parts: withPlain(encodeInt8(vector, random)) };
      case "top_k": {
        const indices = largest(vector.values, fraction ?? 1);
        return { parts: withPlain(encodeSparse(vector.values, indices)), indices };
      }
    }
  }

  /** Decode weights that came as float16. The manifest fixes every array's type and size, so the file's are checked. */
  decode(parts: Parts): Tensors {
    const halves = fitting(parts, VALUES, "float16", [this.#size]).data;
    const scales = fitting(parts, SCALES, "float32", [this.#shared.length]).data;
    const weights = new Map<string, Tensor>();
    for (const { name, dtype, shape } of this.#buffers) weights.set(name, fitting(parts, name, dtype, shape));
    if (parts.size > weights.size + 2) throw new RangeError("they hold an array that is no part of the encoding");
    for (const [index, { name, shape, span }] of this.#shared.entries()) {
      weights.set(name, { dtype: "float32", shape, data: decodeFloat16(halves.subarray(...span), scales[index] ?? 0) });
    }
    return weights;
  }

  /** Lay the shared weights end to end in a new vector, with zeros for any that is missing or of another shape. */
  join(tensors: Tensors): Float32Array {
    const values = new Float32Array(this.#size);
    for (const { name, shape, span } of this.#shared) {
      const tensor = tensors.get(name);
      if (tensor && sameShape(tensor.shape, shape)) values.set(numbersOf(tensor), span[0]);
    }
    return values;
  }

  /** Cut such a vector back into tensors, which are views of `values`. */
  split(values: Float32Array): Tensors {
    return new Map(
      this.#shared.map(({ name, shape, span }) => [name, { dtype: "float32", shape, data: values.subarray(...span) }]),
    );
  }
}

/** Return a table's rows that are not all zeros, and their indices, or else the whole table if that is no larger. */
function byRow(name: string, table: Tensor): (readonly [string, Tensor])[] {
  const [[count = 0, ...rest], values] = [table.shape, numbersOf(table)];
  const width = sizeOf(rest);
  const row = (index: number) => values.subarray(index * width, (index + 1) * width);
  const indices = new Uint32Array(count).map((_, index) => index).filter((index) => row(index).some(Boolean));
  if (indices.length * (width + 2) >= values.length) return [[name, table]];
  const data = new Float32Array(indices.length * width);
  for (const [place, index] of indices.entries()) data.set(row(index), place * width);
  return [
    [name, { dtype: "float32", shape: [indices.length, ...rest], data }],
    [`.rows.${name}`, tensorOf("int64", [indices.length], indices)],
  ];
}

function fitting<D extends Part["dtype"]>(parts: Parts, name: string, dtype: D, shape: Shape) {
  const part = parts.get(name);
  if (part?.dtype === dtype && sameShape(part.shape, shape)) return part as Extract<Part, { dtype: D }>;
  throw new RangeError(`they lack ${JSON.stringify(name)} as ${dtype} [${shape.join(", ")}]`);
}

// These cannot clash with a buffer's name, since no name in a `state_dict` begins with a dot.
const VALUES = ".values";
const SCALES = ".scales";

/** The least normal float32. Some processors read anything smaller as zero. */
const MIN_SCALE = 2 ** -126;

const peak = (values: Float32Array): number => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);

const clamp = (value: number, limit: number): number => Math.min(Math.max(value, -limit), limit);

const withScales = (values: Part, scales: Float32Array): Parts =>
  new Map([
    [VALUES, values],
    [SCALES, { dtype: "float32", shape: [scales.length], data: scales }],
  ]);

/** Several tensors' values, end to end. */
interface Vector {
  readonly values: Float32Array;
  /** Where each tensor lies among the values. */
  readonly spans: readonly (readonly [start: number, end: number])[];
}

/** The last float16 below 2¹⁵. Rounding up to that power could overflow even float32. */
const LARGEST = 2 ** 15 - 16;
const SIGN = 0x8000;

/**
 * Encode in half precision, with a scale for each tensor.
 *
 * Bare float16 ends at 65,504 and begins to lose digits at 0.00006, and updates pass both. The scale is a power of two,
 * so it moves that window to where the tensor's values are and adds no rounding of its own.
 */
export function encodeFloat16({ values, spans }: Vector): Parts {
  const [halves, scales] = [new Uint16Array(values.length), new Float32Array(spans.length)];
  for (const [index, [start, end]] of spans.entries()) {
    const greatest = peak(values.subarray(start, end));
    let scale = MIN_SCALE;
    while (greatest / scale >= 2 ** 15) scale *= 2;
    scales[index] = scale;
    for (let at = start; at < end; at++) halves[at] = toHalf(clamp((values[at] ?? 0) / scale, LARGEST));
  }
  return withScales({ dtype: "float16", shape: [halves.length], data: halves }, scales);
}

export function decodeFloat16(halves: Uint16Array, scale: number): Float32Array {
  if (!(scale > 0 && scale < Infinity)) throw new RangeError("a scale is not a positive number");
  return new Float32Array(halves.length).map((_, at) => fromHalf(halves[at] ?? 0) * scale);
}

// Node 20 and older phones have no Float16Array, and its polyfill is some fifty times slower. A half is a whole number
// of 2⁻²⁴, of which it keeps the leading 11 bits. The first of those adds the missing 1 to the exponent's field, so
// subnormals need no case of their own.

function toHalf(value: number): number {
  const units = Math.abs(value) * 2 ** 24;
  const dropped = Math.max(32 - Math.clz32(units / 2 ** 11), 0);
  const kept = units / (1 << dropped) + 2 ** 52 - 2 ** 52; // No fraction fits beside 2⁵², so this rounds, ties to even.
  return (1 / value < 0 ? SIGN : 0) | ((dropped << 10) + kept);
}

export function fromHalf(bits: number): number {
  const [sign, exponent, fraction] = [bits & SIGN ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return (sign * (exponent ? (1024 + fraction) * (1 << (exponent - 1)) : fraction)) / 2 ** 24;
}

const STEPS = 127;

/**
 * Round stochastically to 8 bits, with a scale for each tensor (QSGD under the maximum norm; Alistarh et al., 2017).
 * The rounding is right on average, so a mean of many updates is finer than any one of them.
 */
function encodeInt8({ values, spans }: Vector, random: Random): Parts {
  const [steps, scales] = [new Int8Array(values.length), new Float32Array(spans.length)];
  for (const [index, [start, end]] of spans.entries()) {
    const scale = Math.fround(Math.max(peak(values.subarray(start, end)) / STEPS, MIN_SCALE));
    scales[index] = scale;
    for (let at = start; at < end; at++) steps[at] = clamp(Math.floor((values[at] ?? 0) / scale + random()), STEPS);
  }
  return withScales({ dtype: "int8", shape: [steps.length], data: steps }, scales);
}

/** Return the rising indices of the values of greatest magnitude (Aji and Heafield, 2017). The earlier wins a tie. */
function largest(values: Float32Array, fraction: number): Uint32Array {
  const k = Math.min(Math.max(Math.floor(fraction * values.length + 0.5), 1), values.length);
  const top = values
    .map(Math.abs)
    .sort()
    .subarray(values.length - k);
  const least = top[0] ?? 0;
  const indices = new Uint32Array(k);
  let ties = top.lastIndexOf(least) + 1;
  for (let index = 0, rank = 0; index < values.length; index++) {
    const magnitude = Math.abs(values[index] ?? 0);
    if (magnitude > least || (magnitude === least && ties-- > 0)) indices[rank++] = index;
  }
  return indices;
}

/**
 * Encode the values at `indices`, and those indices in Elias and Fano's code: the low byte of each as it is, and the
 * rest in unary, as bit `(index >> 8) + rank` of a bitmap. That is about 9 bits an index, and always the same length.
 */
function encodeSparse(values: Float32Array, indices: Uint32Array): Parts {
  const highs = new Uint8Array(Math.ceil((indices.length + (values.length >>> 8)) / 8));
  for (const [rank, index] of indices.entries()) {
    const bit = (index >>> 8) + rank;
    highs[bit >>> 3] = (highs[bit >>> 3] ?? 0) | (1 << (bit & 7));
  }
  const chosen = Float32Array.from(indices, (index) => values[index] ?? 0);
  return new Map([
    ...encodeFloat16({ values: chosen, spans: [[0, chosen.length]] }),
    [".lows", uint8Part(Uint8Array.from(indices, (index) => index & 255))],
    [".highs", uint8Part(highs)],
  ]);
}

const uint8Part = (data: Uint8Array): Part => ({ dtype: "uint8", shape: [data.length], data });
