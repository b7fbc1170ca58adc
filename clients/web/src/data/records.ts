/**
 * What every data format gives: named fields, each of which can say where any of its values came from.
 *
 * A field's type and shape are changed only where that keeps its meaning.
 */

import type { Manifest } from "../bundle/manifest.ts";
import { DataError } from "../errors.ts";
import { type DType, type Shape, sameShape, sizeOf, type Tensor, tensorOf } from "../tensors.ts";

/** The limit on a file, and on an unpacked array. A phone silently kills a page that outgrows its memory. */
const MAX_MEBIBYTES = 256;
const MAX_LISTED = 12;
const MAX_QUOTED = 60;

/** Integers of 64 bits stay `bigint`, since a `number` would round them. */
export type Numeric = number | bigint;
export type Value = Numeric | string;

/** Values in row-major order. The first axis counts the examples. */
export interface Values<V extends Value = Value> {
  readonly shape: Shape;
  readonly data: ArrayLike<V>;
  /** If the examples are sequences, each one's length. The first axis then counts their steps, end to end. */
  readonly lengths?: readonly number[] | undefined;
}

/** One array, or some columns of a table. Unless it is raw cells, it is all text or all finite numbers. */
export interface Field<V extends Value = Value> extends Values<V> {
  /** Say where the field is, or where its value at `position` is, for a message. */
  place(position?: number): string;
  /** Say where an example is, if there are several. */
  placeOfRow?(row: number): string;
}

/** Examples as a table or some arrays have them, with the same number of rows in every field. */
export interface Records {
  label(name: string, classes: readonly string[] | null): Field;
  /** Whether what `columns` would make is stored whole, as `name`, in their place. In a table it never is. */
  hasVector?(name: string, columns: readonly string[]): boolean;
  feature(name: string): Field<Numeric>;
  /** A column as it is stored, in which alone there may be gaps. */
  cells(column: string): Field;
  /** A column of numbers with NaN for each gap, if the format has its own way to write numbers. */
  amounts?(column: string): Field<number>;
}

/** The part of a manifest that says what an example is. */
export type DataLayout = Pick<Manifest, "features" | "labels"> & Partial<Manifest>;

/** Name an input that no table can give, since it lists no columns. A table's own order is never relied on. */
export const inputWithoutColumns = (features: DataLayout["features"]): string | undefined =>
  Object.entries(features).find(
    ([, { columns, encoding, shape }]) => !columns?.length && !encoding && sizeOf(shape) > 1,
  )?.[0];

export const isNumeric = (field: Field): field is Field<Numeric> => typeof field.data[0] !== "string";

export const fault = (field: Field, problem: string): DataError => new DataError(`${field.place()} ${problem}`);

/** Throw if any value is wrong, with a message that shows the first such value and then `problem`. */
export function refuse<V extends Value>(
  field: Field<V>,
  isWrong: (value: V, position: number) => boolean,
  problem: string,
): void {
  const position: number = Array.prototype.findIndex.call(field.data, isWrong);
  if (position < 0) return;
  const value = field.data[position];
  const shown = typeof value === "string" ? quoted(value) : spelled(field, position);
  throw new DataError(
    `${field.place(position)}: ${value === "" || Number.isNaN(value) ? "the cell" : shown} ${problem}`,
  );
}

/** Throw if the length of any sequence is wrong, with a message that shows the first such one and then `problem`. */
export function refuseLengths(field: Field, isWrong: (length: number, row: number) => boolean, problem: string): void {
  const row = field.lengths?.findIndex(isWrong) ?? -1;
  if (row < 0) return;
  throw new DataError(`${field.placeOfRow?.(row) ?? field.place()}: its length is ${field.lengths?.[row]}, ${problem}`);
}

/** Spell a value as it was written: 0.1 in float32 is "0.1", and not "0.10000000149011612". */
export function spelled({ data }: Values, position: number): string {
  if (data instanceof Float32Array) {
    for (let digits = 1; digits < 9; digits++) {
      const short = Number(data[position]?.toPrecision(digits));
      if (Math.fround(short) === data[position]) return String(short);
    }
  }
  return String(data[position]);
}

export const quoted = (text: string): string =>
  JSON.stringify(text.length > MAX_QUOTED ? `${text.slice(0, MAX_QUOTED)}…` : text);

export function listed(names: readonly string[]): string {
  const shown = names.slice(0, MAX_LISTED).map(quoted).join(", ");
  return names.length > MAX_LISTED ? `${shown} and ${names.length - MAX_LISTED} more` : shown;
}

/** Throw if `what` is too large to read. Call it with a file's size before bringing the file into memory. */
export function checkSize(what: string, bytes: number): void {
  if (bytes > MAX_MEBIBYTES * 2 ** 20) {
    throw new DataError(`${what} is over ${MAX_MEBIBYTES} MiB, the most that this device reads. Use fewer rows.`);
  }
}

export const isWhole = (value: Numeric): boolean => typeof value === "bigint" || Number.isInteger(value);

/** Return the field as a tensor of `dtype`, or throw at the first value that this type cannot hold. */
export function converted(field: Field<Numeric>, dtype: DType): Tensor {
  const { shape } = field;
  const fix = "Correct it, or remove the row.";
  if (dtype === "int64") {
    const fits = (value: Numeric) => isWhole(value) && value >= -(2 ** 63) && value < 2 ** 63;
    refuse(field, (value) => !fits(value), `is not a whole number of 64 bits. ${fix}`);
    const data = new BigInt64Array(field.data.length).map((_, position) => BigInt(field.data[position] ?? 0));
    return { dtype, shape, data };
  }
  const data = new Float32Array(field.data.length).map((_, position) => Number(field.data[position]));
  if (dtype === "bool") {
    refuse(field, (value) => Number(value) !== 0 && Number(value) !== 1, `is not 0 or 1. ${fix}`);
    return tensorOf(dtype, shape, data);
  }
  refuse(field, (_, position) => !Number.isFinite(data[position]), `is too large for the model. ${fix}`);
  return { dtype, shape, data };
}

/**
 * Give the field's examples the shape `wanted`.
 *
 * A vector may be folded or unfolded, and axes of 1 come and go. [64, 6] as [6, 64] would scramble the values.
 */
export function reshaped(field: Field<Numeric>, wanted: Shape): Field<Numeric> {
  const [rows = 0, ...stored] = field.shape;
  if (sizeOf(stored) !== sizeOf(wanted)) {
    const problem = `has ${describeShape(stored)} for each example, but this job takes ${describeShape(wanted)}`;
    throw fault(field, `${problem}. Check that this is the right data.`);
  }
  const [axes, wantedAxes] = [squeezed(stored), squeezed(wanted)];
  if (!sameShape(axes, wantedAxes) && axes.length !== 1 && wantedAxes.length !== 1) {
    const problem = `has examples of shape [${stored.join(", ")}], but this job takes [${wanted.join(", ")}]`;
    throw fault(field, `${problem}. Transpose or reshape the array so that its axes match.`);
  }
  return { ...field, shape: [rows, ...wanted] };
}

const squeezed = (shape: Shape): Shape => shape.filter((length) => length !== 1);

const describeShape = (shape: Shape): string =>
  sizeOf(shape) === 1 ? "1 value" : `${squeezed(shape).join(" × ")} values`;
