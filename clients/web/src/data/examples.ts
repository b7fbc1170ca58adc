/** A device's examples: read from a file or taken from memory, and fitted to a bundle's manifest. */

import { DataError } from "../errors.ts";
import { type Feature, type Label, madeFrom } from "../specs.ts";
import { type Batch, batchOf, type Shape, sizeOf, type Tensor, tensorOf } from "../tensors.ts";
import { type LazyArrays, openNpz, readArrays } from "./arrays.ts";
import { decodeText, folded } from "./delimited.ts";
import { encode, timesIn } from "./encoding.ts";
import {
  checkSize,
  converted,
  type DataLayout,
  type Field,
  fault,
  isNumeric,
  isWhole,
  listed,
  type Numeric,
  type Records,
  refuse,
  reshaped,
  spelled,
  type Value,
  type Values,
} from "./records.ts";
import { checkSharedLengths, fitRows, madeFeature } from "./sequences.ts";
import { readNumber, readTable } from "./table.ts";

export interface DataFile {
  /** The name that messages call the file by. Its format is told from its content. */
  readonly name: string;
  readonly bytes: Uint8Array;
}

const OTHER_FORMATS = [
  ["\x93NUMPY", "a single NumPy array"],
  ["\x1f\x8b", "compressed with gzip"],
  // A table may start with PAR1 too, and in Windows-1252 with a pickle's first byte, which is the euro sign.
  ...[2, 3, 4, 5].map((protocol) => [String.fromCharCode(0x80, protocol), "a pickle"] as const),
  ["\xd0\xcf\x11\xe0", "an Excel workbook"],
  ["PAR1\x15", "a Parquet file"],
  ["SQLite format 3", "an SQLite database"],
  ["%PDF", "a PDF"],
  ["\xff\xd8\xff", "a picture"],
  ["\x89PNG", "a picture"],
] as const;

/** Read every row of an npz or a table, as the programs take it. A `DataError` names the first misfit. */
export const readExamples = (file: DataFile, manifest: DataLayout): Batch =>
  toBatch(openRecords(file, manifest), manifest);

/** Copy arrays in memory into the same form. They are named after the manifest's features and labels. */
export const fitExamples = (arrays: ExampleArrays, manifest: DataLayout): Batch =>
  toBatch(readArrays("The data", inMemory(arrays)), manifest);

function openRecords({ name, bytes }: DataFile, layout: DataLayout): Records {
  checkSize(name, bytes.length);
  const start = String.fromCharCode(...bytes.subarray(0, 16));
  const isZip = start.startsWith("PK\x03\x04") || start.startsWith("PK\x05\x06");
  if (isZip) return readArrays(name, openNpz(name, bytes));
  const other = OTHER_FORMATS.find(([signature]) => start.startsWith(signature));
  if (other) throw new DataError(`${name} is ${other[1]}. Choose a CSV file, or an npz saved by numpy.savez.`);
  return readTable(name, decodeText(name, bytes), layout);
}

/** Fit records to a job, or throw a `DataError` that names the first misfit. */
export function toBatch(stored: Records, layout: DataLayout): Batch {
  const labels = Object.entries(layout.labels).map(([name, label]) => ({
    name,
    label,
    field: readLabel(stored, name, label),
  }));
  const [fields, fitted] = [new Map<string, Field>(), new Map<string, Tensor>()];
  for (const [name, feature] of Object.entries(layout.features).filter(([, each]) => !madeFrom(each))) {
    const field = feature.encoding ? encode(stored, feature.encoding) : stored.feature(name);
    fields.set(name, field);
    fitted.set(
      name,
      fitRows(field, feature, layout, (rows, shape) => fitFeature(rows, { ...feature, shape: [...shape] })),
    );
  }
  for (const { name, label, field } of labels) {
    const class_axis = label.class_axis - Number(label.pad !== undefined && label.class_axis > 0);
    fields.set(name, field);
    fitted.set(
      name,
      fitRows(field, label, layout, (rows, shape) => fitLabel(rows, { ...label, shape: [...shape], class_axis })),
    );
  }
  checkSharedLengths(fields, layout);
  const features = Object.entries(layout.features).map(
    ([name, feature]) => [name, fitted.get(name) ?? madeFeature(feature, fitted, layout)] as const,
  );
  const batch = batchOf(new Map(features), new Map(labels.map(({ name }) => [name, fitted.get(name) as Tensor])));
  return layout.holdout_time ? { ...batch, times: timesIn(stored, layout.holdout_time) } : batch;
}

function fitFeature(stored: Field<Numeric>, { shape, dtype, limit }: Feature): Tensor {
  const field = reshaped(stored, shape);
  const tensor = converted(field, dtype);
  if (limit) {
    const problem = `is out of range: the model knows ids from 0 to ${limit - 1}. Correct it, or remove the row.`;
    refuse(field, (id) => id < 0 || id >= limit, problem);
  }
  return tensor;
}

const UNKNOWN = -1;

/** Read a label under its own name, or else from its columns, side by side. */
function readLabel(stored: Records, name: string, { columns, classes }: Label): Field {
  if (!columns?.length || stored.hasVector?.(name, columns)) return stored.label(name, classes);
  const fields = columns.map((column) => stored.label(column, classes));
  for (const field of fields) {
    if (field.lengths || sizeOf(field.shape.slice(1)) !== 1) {
      throw fault(field, "has several values for an example, but this job reads one there. Store one.");
    }
    if (!isNumeric(field) && fields.some(isNumeric)) {
      throw fault(field, "holds text, but the label's other columns hold numbers. Store them alike.");
    }
  }
  const [rows, width] = [fields[0]?.shape[0] ?? 0, fields.length];
  const fieldAt = (position: number) => fields[position % width] as Field;
  const data = Array.from({ length: rows * width }, (_, at) => fieldAt(at).data[Math.floor(at / width)] as Value);
  const place = (at?: number) => (at === undefined ? fieldAt(0).place() : fieldAt(at).place(Math.floor(at / width)));
  return { shape: [rows, width], data, place };
}

/** Turn labels as they are stored into labels as the loss takes them. */
function fitLabel(stored: Field, label: Label): Tensor {
  const classes = label.classes ?? [];
  const isAmount = label.kind === "value" && label.dtype === "float32";
  if (!isNumeric(stored) && (isAmount || !classes.length)) {
    throw fault(stored, "holds text, but this job's labels are numbers. Store numbers.");
  }
  // Numbers are indices already, unless the classes are numbers too.
  const renumbers = classes.length > 0 && classes.every((name) => typeof meaning(name) === "number");
  const labels = isNumeric(stored) && !renumbers ? stored : numbered(stored, classes);

  if (label.kind === "index") {
    checkIndices(stored, labels, label.class_count, label.ignore_index);
  } else if (label.kind !== "value") {
    // The manifest's axis counts the batch's too, and from the end if it is negative.
    const axis = (label.class_axis < 0 ? label.class_axis + 1 + label.shape.length : label.class_axis) - 1;
    const count = label.shape[axis] ?? 1;
    if (count > 1 && sizeOf(labels.shape.slice(1)) * count === sizeOf(label.shape)) {
      checkIndices(stored, labels, count, null);
      return oneHot(labels, label, axis);
    }
    const isOutside = (value: Numeric = 0) => value < 0 || value > 1;
    const problem = "is out of range: this job's labels go from 0 to 1. Correct it, or remove the row.";
    refuse(stored, (_, position) => isOutside(labels.data[position]), problem);
  }
  return converted(reshaped(labels, label.shape), label.dtype);
}

/** Turn labels into indices into `classes`. A loose match counts only where one class alone has it. */
function numbered(labels: Field, classes: readonly string[]): Field<number> {
  const indices = new Map(classes.map((name, index) => [name, index]));
  const loose = new Map<string | number, number>();
  for (const [name, index] of indices) loose.set(meaning(name), loose.has(meaning(name)) ? UNKNOWN : index);

  const data = new Int32Array(labels.data.length).map((_, position) => {
    const text = spelled(labels, position);
    return indices.get(text) ?? loose.get(meaning(text)) ?? UNKNOWN;
  });
  const problem = `is not one of this job's labels, which are ${listed(classes)}. Correct it, or remove the row.`;
  refuse(labels, (_, position) => data[position] === UNKNOWN, problem);
  return { ...labels, data };
}

/** Return a key that is equal for `Walk` and `walk`, and for `1` and `1.0`. */
function meaning(text: string): string | number {
  const number = readNumber(text);
  return Number.isNaN(number) ? folded(text) : number;
}

function checkIndices(stored: Field, indices: Field<Numeric>, count: number | null, ignored: number | null): void {
  const isClass = (index: Numeric = 0) => isWhole(index) && index >= 0 && (count === null || index < count);
  const isWrong = (index?: Numeric) => !isClass(index) && Number(index) !== ignored;
  const range = count === null ? "from 0" : `from 0 to ${count - 1}`;
  const problem = `is not one of this job's labels, which are whole numbers ${range}. Correct it, or remove the row.`;
  refuse(stored, (_, position) => isWrong(indices.data[position]), problem);
}

function oneHot(labels: Field<Numeric>, label: Label, axis: number): Tensor {
  const otherAxes = label.shape.filter((_, other) => other !== axis);
  const { shape, data: indices } = reshaped(labels, otherAxes);
  const [count = 1, ...inner] = label.shape.slice(axis);
  const stride = sizeOf(inner);
  const targets = new Uint8Array(indices.length * count);
  for (let position = 0; position < indices.length; position++) {
    const offset = position % stride;
    targets[(position - offset) * count + Number(indices[position]) * stride + offset] = 1;
  }
  return tensorOf(label.dtype, [shape[0] ?? 0, ...label.shape], targets);
}

const MAX_AXES = 32;

type Element = Value | boolean;
type Nested = ArrayLike<Element | Nested>;

/** An array with a row for each example: nested, with innermost arrays that may be typed, or flat with a `shape`. */
export type ExampleArray = Nested | { readonly shape: Shape; readonly data: ArrayLike<Element> };

export type ExampleArrays = Readonly<Record<string, ExampleArray>> | ReadonlyMap<string, ExampleArray>;

function inMemory(arrays: ExampleArrays): LazyArrays {
  const named: [string, ExampleArray][] = arrays instanceof Map ? [...arrays] : Object.entries(arrays);
  return new Map(named.map(([name, array]) => [name, (place) => flattenRows(array, place)]));
}

/** Flatten an array with a row for each example. Rows that differ in length are sequences. */
function flattenRows(array: ExampleArray, place: string): Values {
  const rows: unknown[] = Array.isArray(array) ? array : [];
  const lengths = rows.filter(isList).map(({ length }) => length);
  if (lengths.length < rows.length || new Set(lengths).size < 2) return flatten(array, place);
  return {
    ...flatten(
      rows.flatMap((row) => Array.from(row as Nested)),
      place,
    ),
    lengths,
  };
}

const isList = (value: unknown): value is ArrayLike<unknown> => Array.isArray(value) || ArrayBuffer.isView(value);

/** Return an array's shape and its values in row-major order, or throw if it is ragged or holds anything else. */
export function flatten(array: ExampleArray, place: string): Values {
  const irregular = () =>
    new DataError(`${place} is not a plain array. Give every row one shape, and only numbers or only text.`);
  if (Object(array) !== array) throw irregular();
  if ("shape" in array) {
    if (!Array.isArray(array.shape)) throw irregular();
    const { shape, data } = flatten(array.data, place);
    const isShape = array.shape.every((length) => Number.isInteger(length) && length >= 0);
    if (isShape && shape.length === 1 && sizeOf(array.shape) === data.length) return { shape: array.shape, data };
    throw new DataError(
      `${place} has ${data.length} values, which is not what shape [${array.shape.join(", ")}] holds.`,
    );
  }
  if (!isList(array) || array instanceof DataView) throw irregular();
  // A typed array needs no checking, which matters since an app's largest arrays are typed.
  if (ArrayBuffer.isView(array)) return { shape: [array.length], data: array as ArrayLike<Numeric> };

  const shape: number[] = [];
  for (let part: unknown = array; isList(part) && shape.length < MAX_AXES; part = part[0]) shape.push(part.length);
  const data: Value[] = [];
  const visit = (part: unknown, axis: number): void => {
    if (axis < shape.length) {
      if (!isList(part) || part.length !== shape[axis]) throw irregular();
      for (let index = 0; index < part.length; index++) visit(part[index], axis + 1);
    } else if (typeof part === "boolean") data.push(Number(part));
    else if (typeof part === "number" || typeof part === "bigint" || typeof part === "string") data.push(part);
    else throw irregular();
  };
  visit(array, 0);
  if (data.some((value) => (typeof value === "string") !== (typeof data[0] === "string"))) throw irregular();
  return { shape, data };
}
