/** Safetensors, the one format of tensors on disk and on the wire: the header's length, a JSON header, the elements. */

import * as z from "zod/mini";
import { EdgeError } from "./errors.ts";
import { jsonBytes, parseJson } from "./files.ts";
import { nonNegativeInt } from "./specs.ts";
import { ARRAYS, bytesOf, elementsIn, type Shape, sizeOf, type Tensor, type Tensors } from "./tensors.ts";

/** The types that only updates, totals and the parts of frozen weights have. A float16 is held as its bits. */
interface Packed {
  float64: Float64Array;
  float16: Uint16Array;
  int16: Int16Array;
  int8: Int8Array;
  uint8: Uint8Array;
}

/** One array of a file. */
export type Part = Tensor | { [D in keyof Packed]: { dtype: D; shape: Shape; data: Packed[D] } }[keyof Packed];
export type Parts = ReadonlyMap<string, Part>;

const HOLDERS = {
  ...ARRAYS,
  float64: Float64Array,
  float16: Uint16Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
};
const CODES = {
  float32: "F32",
  int64: "I64",
  bool: "BOOL",
  float64: "F64",
  float16: "F16",
  int16: "I16",
  int8: "I8",
  uint8: "U8",
} as const;
const DTYPES = Object.fromEntries(Object.entries(CODES).map(([dtype, code]) => [code, dtype]));
const METADATA = "__metadata__";
const LENGTH_BYTES = 8;

const Entry = z.object({
  dtype: z.enum(CODES),
  shape: z.array(nonNegativeInt),
  data_offsets: z.tuple([nonNegativeInt, nonNegativeInt]),
});
/** The header's schema is not `z.record`, which would drop a tensor named `__proto__`. */
const Header = z.custom<Record<string, unknown>>((header) => typeof header === "object" && !Array.isArray(header));
const Metadata = z.optional(z.record(z.string(), z.string()));

export type Metadata = Readonly<Record<string, string>>;

/** Write arrays in the reference library's order, widest type first and then by name, which keeps each aligned. */
export function encode(tensors: Parts, metadata?: Metadata): Uint8Array<ArrayBuffer> {
  const ordered = [...tensors].sort(
    ([a, first], [b, second]) => second.data.BYTES_PER_ELEMENT - first.data.BYTES_PER_ELEMENT || (a < b ? -1 : 1),
  );
  let size = 0;
  const entries = ordered.map(([name, { dtype, shape, data }]) => {
    size += data.byteLength;
    return [name, { dtype: CODES[dtype], shape, data_offsets: [size - data.byteLength, size] }];
  });
  const header = jsonBytes({ [METADATA]: metadata, ...Object.fromEntries(entries) });
  let offset = LENGTH_BYTES + Math.ceil(header.length / 8) * 8;
  const bytes = new Uint8Array(offset + size).fill(0x20, LENGTH_BYTES, offset);
  new DataView(bytes.buffer).setBigUint64(0, BigInt(offset - LENGTH_BYTES), true);
  bytes.set(header, LENGTH_BYTES);
  for (const [, tensor] of ordered) {
    bytes.set(bytesOf(tensor), offset);
    offset += tensor.data.byteLength;
  }
  return bytes;
}

/** Read a file that may hold only the types that a model has. */
export function decode(bytes: Uint8Array): { tensors: Tensors; metadata: Metadata } {
  const { parts, metadata } = decodeParts(bytes);
  const packed = [...parts.values()].find(({ dtype }) => !(dtype in ARRAYS));
  if (packed) throw new EdgeError(`a file of tensors holds ${packed.dtype}, which no model has`);
  return { tensors: parts as Tensors, metadata };
}

/** Read a file's arrays as views of `bytes`. Throw an `EdgeError` if it is not safetensors. */
export function decodeParts(bytes: Uint8Array): { parts: Parts; metadata: Metadata } {
  try {
    const start =
      LENGTH_BYTES + Number(new DataView(bytes.buffer, bytes.byteOffset, bytes.length).getBigUint64(0, true));
    if (start > bytes.length) throw new RangeError("the header runs past the end");
    const { [METADATA]: metadata, ...entries } = Header.parse(parseJson(bytes.subarray(LENGTH_BYTES, start)));
    const body = bytes.subarray(start);
    return {
      parts: new Map(Object.entries(entries).map(([name, entry]) => [name, view(body, Entry.parse(entry))])),
      metadata: Metadata.parse(metadata) ?? {},
    };
  } catch (cause) {
    throw new EdgeError("a file of tensors is damaged, or is not safetensors", { cause });
  }
}

function view(body: Uint8Array, { dtype: code, shape, data_offsets: [begin, end] }: z.infer<typeof Entry>): Part {
  const dtype = DTYPES[code] as Part["dtype"];
  if (end > body.length || end - begin !== sizeOf(shape) * HOLDERS[dtype].BYTES_PER_ELEMENT) {
    throw new RangeError("a tensor does not fill its place in the file");
  }
  return { dtype, shape, data: elementsIn(body.subarray(begin, end), HOLDERS[dtype], shape) } as Part;
}
