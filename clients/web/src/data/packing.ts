/**
 * One example as a store holds it: a CRC-32, and then safetensors with the numeric fields, and the text as metadata.
 *
 * Only what could suit no job is refused here. Whether an example suits a given job is decided in `stored.ts`.
 */

import { DataError } from "../errors.ts";
import { crc32 } from "../files.ts";
import { decodeParts, encode, type Part } from "../safetensors.ts";
import { type ExampleArray, flatten } from "./examples.ts";
import { type Numeric, quoted, type Values } from "./records.ts";

const MAX_MEBIBYTES = 16;
const MAX_FIELDS = 4096;
const MAX_NAME_LENGTH = 200;
const CHECKSUM_BYTES = 8; // Four would do, but would leave the arrays unaligned.

/** Precedes each name, so that none is the one that safetensors keeps for its metadata. */
const MARK = ".";

/**
 * One example. A field is a number, text, an array that may be nested or typed, or a flat array with a `shape`.
 * A `Date` counts as its text in UTC, and null as a missing value.
 */
export type Example = Readonly<Record<string, number | bigint | boolean | string | Date | null | ExampleArray>>;

/** Return an example's fields, as `unpack` would after `pack`. */
export const fieldsIn = (example: Example): Map<string, Values> =>
  new Map(fieldsOf(example).map(([name, value]) => [name, plain(value, `The example's field ${quoted(name)}`)]));

/** Pack an example, or throw a `DataError` that names the field at fault. */
export function pack(example: Example): Uint8Array {
  const [parts, texts] = [new Map<string, Part>(), {} as Record<string, string>];
  let size = 0;
  for (const [name, value] of fieldsOf(example)) {
    const place = `The example's field ${quoted(name)}`;
    const values = plain(value, place);
    if (typeof values.data[0] === "string") {
      texts[MARK + name] = JSON.stringify(values);
      size += new TextEncoder().encode(texts[MARK + name]).length;
    } else {
      const part = partOf(values as Values<Numeric>, place);
      parts.set(MARK + name, part);
      size += part.data.byteLength;
    }
    if (size > MAX_MEBIBYTES * 2 ** 20) {
      throw new DataError(`${place} takes it past ${MAX_MEBIBYTES} MiB, which is the limit. Store less.`);
    }
  }
  const body = encode(parts, texts);
  const bytes = new Uint8Array(CHECKSUM_BYTES + body.length);
  new DataView(bytes.buffer).setUint32(0, crc32(body), true);
  bytes.set(body, CHECKSUM_BYTES);
  return bytes;
}

/** Return an example's fields, whose shapes have no axis for the rows, or undefined if it is damaged. */
export function unpack(bytes: Uint8Array): Map<string, Values> | undefined {
  const body = bytes.subarray(CHECKSUM_BYTES);
  if (!body.length || new DataView(bytes.buffer, bytes.byteOffset).getUint32(0, true) !== crc32(body)) return undefined;
  const { parts, metadata } = decodeParts(body);
  const texts = Object.entries(metadata).map(([name, text]): [string, Values] => [name, JSON.parse(text)]);
  return new Map([...parts, ...texts].map(([name, values]) => [name.slice(MARK.length), values]));
}

function fieldsOf(example: Example): [string, Example[string]][] {
  const isObject = Object.prototype.toString.call(example) === "[object Object]";
  const fields = isObject ? Object.entries(example) : [];
  if (!fields.length) {
    throw new DataError(
      'The example has no fields. Give one example as an object, such as { x: [0.5, 1], y: "walk" }.',
    );
  }
  if (fields.length > MAX_FIELDS) {
    throw new DataError(`The example has ${fields.length} fields, past the limit of ${MAX_FIELDS}. Use an array.`);
  }
  const [misnamed] = fields.find(([name]) => !name || name.length > MAX_NAME_LENGTH) ?? [];
  if (misnamed === undefined) return fields;
  throw new DataError(`The example has a field named ${quoted(misnamed)}. Use 1 to ${MAX_NAME_LENGTH} characters.`);
}

function plain(given: Example[string], place: string): Values {
  const value = given instanceof Date ? (given.toJSON() ?? "") : given === null ? "" : given;
  const isSingle = Object(value) !== value;
  const { shape, data } = flatten((isSingle ? [value] : value) as ExampleArray, place);
  if (!data.length) throw new DataError(`${place} is empty. Leave the field out.`);
  return { shape: isSingle ? [] : shape, data };
}

/** Keep the narrow types that pictures and sounds come in, and otherwise use one that rounds nothing. */
function partOf({ shape, data }: Values<Numeric>, place: string): Part {
  if (data instanceof Uint8Array || data instanceof Uint8ClampedArray) {
    return { dtype: "uint8", shape, data: new Uint8Array(data) };
  }
  const values = Array.from(data);
  const wrong = values.find((value) =>
    typeof value === "bigint" ? BigInt.asIntN(64, value) !== value : !Number.isFinite(value),
  );
  if (wrong !== undefined) {
    throw new DataError(
      `${place} holds ${wrong}, which is not a finite number of 64 bits. Correct it, or leave it out.`,
    );
  }
  if (data instanceof Float32Array) return { dtype: "float32", shape, data };
  return values.some((value) => typeof value === "bigint") && values.every((value) => Number.isInteger(Number(value)))
    ? { dtype: "int64", shape, data: BigInt64Array.from(values, BigInt) }
    : { dtype: "float64", shape, data: Float64Array.from(values, Number) };
}
