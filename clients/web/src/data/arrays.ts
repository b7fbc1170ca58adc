/** Named arrays as a source of examples, and NumPy's npz and npy formats that hold them. Nothing is ever unpickled. */

import { strFromU8 } from "fflate";
import { fromHalf } from "../compression.ts";
import { DataError } from "../errors.ts";
import { crc32, extract, sizesIn } from "../files.ts";
import { offsetsOf, type Shape, sizeOf } from "../tensors.ts";
import {
  checkSize,
  type Field,
  fault,
  isNumeric,
  isWhole,
  listed,
  type Numeric,
  quoted,
  type Records,
  refuse,
  refuseLengths,
  type Value,
  type Values,
} from "./records.ts";

/** A reader for each array, so that unused ones may hold anything. `place` is what messages call the array. */
export type LazyArrays = ReadonlyMap<string, (place: string) => Values>;

export function readArrays(origin: string, arrays: LazyArrays): Records {
  let first: { name: string; rows?: number } | undefined;
  const read = (name: string, allowsGaps = false): Field => {
    const field = readField(origin, arrays, name, allowsGaps);
    const rows = field.lengths?.length ?? field.shape[0];
    first ??= { name, rows };
    if (rows === first.rows) return field;
    const problem = `has ${rows} rows, but ${quoted(first.name)} has ${first.rows}`;
    throw fault(field, `${problem}. Give each one row for each example.`);
  };
  return {
    cells: (name) => read(name, true),
    hasVector: (name, columns) =>
      !columns.every((column) => arrays.has(column)) && arrays.has(name) && read(name).shape.length > 1,
    label(name, classes) {
      const field = read(name);
      if (classes && isNumeric(field) && arrays.has("classes")) checkNumbering(field, arrays, origin, classes);
      return field;
    },
    feature(name) {
      const field = read(name);
      if (isNumeric(field)) return field;
      throw fault(field, "holds text, but the model reads numbers. Store numbers.");
    },
  };
}

function readField(origin: string, arrays: LazyArrays, name: string, allowsGaps = false): Field {
  const read = arrays.get(name);
  if (!read) {
    const present = arrays.size ? `It has ${listed([...arrays.keys()])}` : "It is empty";
    throw new DataError(`${origin} has no array ${quoted(name)}, which this job needs. ${present}.`);
  }
  const whole = `${origin}, array ${quoted(name)}`;
  const { shape, data, lengths = lengthsBeside(origin, arrays, name, shape[0]) } = read(whole);
  const placeOfRow = (row: number) => `${whole}, row ${row} counting from 0`;
  const place = (position?: number) => {
    if (position === undefined) return whole;
    const index = Math.floor(position / sizeOf(shape.slice(1)));
    return placeOfRow(lengths ? offsetsOf(lengths).findIndex((offset) => offset > index) - 1 : index);
  };
  const field: Field = { shape, data, lengths, place, placeOfRow };
  if (!shape.length || !data.length) {
    throw fault(field, `has shape [${shape.join(", ")}], so no examples. Store a row for each example.`);
  }
  const fix = "Fill it in, or remove the row.";
  refuseLengths(field, (length) => length === 0, `and a sequence may not be empty. ${fix}`);
  if (allowsGaps) return field;
  if (isNumeric(field)) refuse(field, (value) => !Number.isFinite(Number(value)), `is not a finite number. ${fix}`);
  else refuse(field, (value) => value === "", `is empty. ${fix}`);
  return field;
}

/** Read `x.lengths`, if there is such an array. It divides the `steps` of `x` into a sequence for each example. */
function lengthsBeside(origin: string, arrays: LazyArrays, name: string, steps = 0): number[] | undefined {
  if (!arrays.has(`${name}.lengths`)) return undefined;
  const field = readField(origin, arrays, `${name}.lengths`);
  if (!isNumeric(field) || field.shape.length !== 1) throw fault(field, "should have a whole number for each example.");
  refuse(field, (length) => !isWhole(length) || length < 0, "is no length. Correct it.");
  const lengths = Array.from(field.data, Number);
  const total = offsetsOf(lengths).at(-1);
  if (total === steps) return lengths;
  throw fault(field, `adds up to ${total}, but ${quoted(name)} has ${steps} rows. Store every example's steps there.`);
}

/** Throw if the labels are numbered by the file's own `classes`, in another order than the job's. */
function checkNumbering(labels: Field, arrays: LazyArrays, origin: string, classes: readonly string[]): void {
  const { shape = [], data = [] } = arrays.get("classes")?.(`${origin}, array "classes"`) ?? {};
  if (shape.length !== 1 || data.length > classes.length) return;
  const [own, known] = [Array.from(data), new Set<Value>(classes)];
  const isSubset = new Set(own).size === own.length && own.every((name) => known.has(name));
  if (isSubset && own.some((name, index) => name !== classes[index])) {
    throw fault(labels, `is numbered by other classes than the job's. Number them in the order ${listed(classes)}.`);
  }
}

const SUFFIX = ".npy";

/** The signature and offsets of an entry in a zip's central directory (PKWARE's APPNOTE, section 4.3.12). */
const ENTRY = { signature: 0x02014b50, flags: 8, crc: 16, nameLength: 28, name: 46 };
const UTF8_FLAG = 0x800;

export function openNpz(origin: string, zip: Uint8Array): LazyArrays {
  const unlessDamaged = <T>(read: () => T): T => {
    try {
      return read();
    } catch (cause) {
      if (cause instanceof DataError) throw cause;
      throw new DataError(`${origin} is cut short or damaged. Save or copy it again.`, { cause });
    }
  };
  const members = [...unlessDamaged(() => sizesIn(zip))].filter(([name]) => name.endsWith(SUFFIX));
  if (!members.length) {
    throw new DataError(`${origin} is a zip or a workbook, with no arrays in it. Unzip it, or export it as CSV.`);
  }
  return new Map(
    members.map(([member, size]) => [
      member.slice(0, -SUFFIX.length),
      (place) => {
        checkSize(`${place}, unpacked,`, size);
        return unlessDamaged(() => decodeNpy(unpack(zip, member), place));
      },
    ]),
  );
}

function unpack(zip: Uint8Array, member: string): Uint8Array {
  const bytes = extract(zip, member);
  if (!bytes || crc32(bytes) !== recordedCrc32(zip, member)) throw new Error(`${member} fails its checksum`);
  return bytes;
}

/** Find a member's CRC-32. The central directory comes last, so a search from the end meets it before any array. */
function recordedCrc32(zip: Uint8Array, member: string): number | undefined {
  const view = new DataView(zip.buffer, zip.byteOffset, zip.byteLength);
  for (let at = zip.length - ENTRY.name; at >= 0; at--) {
    if (view.getUint32(at, true) !== ENTRY.signature) continue;
    const name = zip.subarray(at + ENTRY.name, at + ENTRY.name + view.getUint16(at + ENTRY.nameLength, true));
    const isLatin1 = !(view.getUint16(at + ENTRY.flags, true) & UTF8_FLAG);
    if (strFromU8(name, isLatin1) === member) return view.getUint32(at + ENTRY.crc, true);
  }
  return undefined;
}

const MAGIC = "\x93NUMPY";
const MAX_HEADER_BYTES = 10_000;

/** The reader for each of NumPy's codes for a type, which are its kind and its size in bytes. */
const NUMBERS: Readonly<Record<string, (buffer: ArrayBuffer) => ArrayLike<Numeric>>> = {
  b1: (buffer) => new Uint8Array(buffer),
  u1: (buffer) => new Uint8Array(buffer),
  u2: (buffer) => new Uint16Array(buffer),
  u4: (buffer) => new Uint32Array(buffer),
  u8: (buffer) => new BigUint64Array(buffer),
  i1: (buffer) => new Int8Array(buffer),
  i2: (buffer) => new Int16Array(buffer),
  i4: (buffer) => new Int32Array(buffer),
  i8: (buffer) => new BigInt64Array(buffer),
  f2: (buffer) => new Float32Array(new Uint16Array(buffer)).map(fromHalf),
  f4: (buffer) => new Float32Array(buffer),
  f8: (buffer) => new Float64Array(buffer),
};

/** Read one array. Throw a `DataError` if it is of no use to a model, and a plain `Error` if it is damaged. */
function decodeNpy(file: Uint8Array, place: string): Values {
  const { descr, shape, isFortran, body } = readHeader(file);
  const [, order, kind, count] = /^([<>|=])([biufSU])([1-9]\d*)$/.exec(descr) ?? [];
  const numbers = NUMBERS[`${kind}${count}`];
  if (!numbers && kind !== "S" && kind !== "U") {
    const held = descr === "|O" ? "Python objects, which could run code when read" : "neither plain numbers nor text";
    throw new DataError(`${place} holds ${held}. Convert it with .astype(np.float32), or .astype(str) for text.`);
  }
  const width = Number(count) * (kind === "U" ? 4 : 1);
  const size = sizeOf(shape) * width;
  checkSize(`${place}, unpacked,`, size);
  if (body.length < size) throw new Error("the array is shorter than its shape");

  const bytes = isFortran ? toRowMajor(body, shape, width) : new Uint8Array(body.subarray(0, size));
  if (order === ">" && kind !== "S") swapBytes(bytes, kind === "U" ? 4 : width);
  if (numbers) return { shape, data: numbers(bytes.buffer) };
  const decode = kind === "U" ? fromUtf32 : utf8Decoder(place);
  const text = (_: unknown, index: number) => decode(bytes.subarray(index * width, (index + 1) * width));
  return { shape, data: Array.from({ length: sizeOf(shape) }, text) };
}

/** Read the header, which is a Python dictionary written out. */
function readHeader(file: Uint8Array): { descr: string; shape: Shape; isFortran: boolean; body: Uint8Array } {
  const view = new DataView(file.buffer, file.byteOffset, file.byteLength);
  const [start, length] = view.getUint8(6) === 1 ? [10, view.getUint16(8, true)] : [12, view.getUint32(8, true)];
  const header = strFromU8(file.subarray(0, start + Math.min(length, MAX_HEADER_BYTES)), true);
  const shape = /['"]shape['"]: *\(([\dL, ]*)\)/.exec(header)?.[1];
  const order = /['"]fortran_order['"]: *(True|False)/.exec(header)?.[1];
  if (!header.startsWith(MAGIC) || shape === undefined || !order) throw new Error("the array has no header");
  return {
    descr: /['"]descr['"]: *['"](.*?)['"]/.exec(header)?.[1] ?? "",
    shape: shape.match(/\d+/g)?.map(Number) ?? [],
    isFortran: order === "True",
    body: file.subarray(start + length),
  };
}

/** Reorder an array whose first axis changes fastest, as it does in what pandas's `to_numpy` gives. */
function toRowMajor(body: Uint8Array, shape: Shape, width: number): Uint8Array<ArrayBuffer> {
  const count = sizeOf(shape);
  const bytes = new Uint8Array(count * width);
  const axes = shape.filter((length) => length > 1);
  for (let from = 0; from < count; from++) {
    let to = 0;
    let rest = from;
    for (const length of axes) {
      to = to * length + (rest % length);
      rest = Math.floor(rest / length);
    }
    for (let byte = 0; byte < width; byte++) bytes[to * width + byte] = body[from * width + byte] ?? 0;
  }
  return bytes;
}

function swapBytes(bytes: Uint8Array, width: number): void {
  for (let at = 0; at < bytes.length; at += width) bytes.subarray(at, at + width).reverse();
}

/** Return the length of a piece of text without the zeros that NumPy pads it with. */
function unpaddedLength(units: Uint8Array | Uint32Array): number {
  let length = units.length;
  while (units[length - 1] === 0) length--;
  return length;
}

function fromUtf32({ buffer, byteOffset, byteLength }: Uint8Array): string {
  const points = new Uint32Array(buffer, byteOffset, byteLength / 4);
  return points.subarray(0, unpaddedLength(points)).reduce((text, point) => text + String.fromCodePoint(point), "");
}

function utf8Decoder(place: string): (bytes: Uint8Array) => string {
  const decoder = new TextDecoder("utf-8", { fatal: true });
  return (bytes) => {
    try {
      return decoder.decode(bytes.subarray(0, unpaddedLength(bytes)));
    } catch (cause) {
      throw new DataError(`${place} holds bytes that are not UTF-8 text. Store numbers or text.`, { cause });
    }
  };
}
