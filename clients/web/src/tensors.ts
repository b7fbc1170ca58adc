/** Dense arrays in row-major order, with the manifest's names for their types. */

/** The array that holds the elements of each type. A boolean is a byte, 0 or 1. */
interface Elements {
  float32: Float32Array;
  int64: BigInt64Array;
  bool: Uint8Array;
}

export const ARRAYS = { float32: Float32Array, int64: BigInt64Array, bool: Uint8Array } as const;

export type DType = keyof Elements;
export type Shape = readonly number[];

/** A tensor of type `D`, or by default of any type. No code writes to a tensor that it did not make. */
export type Tensor<D extends DType = DType> = {
  [K in D]: { readonly dtype: K; readonly shape: Shape; readonly data: Elements[K]; readonly sequences?: Sequences };
}[D];

/**
 * Marks a device's examples as sequences of different lengths. Their `data` has only the real steps, end to end, and
 * the second axis of their `shape` is the longest that the job takes. A batch that is taken of them is a dense array.
 */
interface Sequences {
  /** The step at which each example starts, and that at which the last one ends. */
  readonly offsets: readonly number[];
  readonly pad: number;
  /** How far a batch is padded, however short its examples are. */
  readonly least: number;
}

/** Tensors by name. This is a Map, since a name may be any text, `__proto__` included. */
export type Tensors = ReadonlyMap<string, Tensor>;

/** Some examples. The first axis of every tensor counts them. */
export interface Batch {
  readonly features: Tensors;
  /** The job's only label. Where it has several or none, this is empty. */
  readonly label: Tensor;
  /** The labels by name, where the job has several or none. */
  readonly labels?: Tensors;
  readonly predictions?: Tensor;
  /** A time for each example, which a holdout by time goes by. Only all of a device's examples have them. */
  readonly times?: readonly number[];
}

export const EMPTY: Tensor = { dtype: "float32", shape: [0], data: new Float32Array() };

export const sizeOf = (shape: Shape): number => shape.reduce((size, length) => size * length, 1);

export const sameShape = (a: Shape, b: Shape): boolean =>
  a.length === b.length && a.every((length, axis) => length === b[axis]);

export const rowsOf = ({ features, label }: Batch): number => ([...features.values()][0] ?? label).shape[0] ?? 0;

/** Make a batch of named features and named labels. */
export function batchOf(features: Tensors, labels: Tensors): Batch {
  const [label, another] = labels.values();
  return label && !another ? { features, label } : { features, label: EMPTY, labels };
}

/** Return a batch's labels by the names that the job gives them. */
export function labelsOf({ label, labels }: Batch, job: { readonly labels: object }): Tensors {
  const names = Object.keys(job.labels);
  return labels ?? new Map(names.length === 1 ? names.map((name) => [name, label]) : []);
}

export const bytesOf = ({ data }: { readonly data: ArrayBufferView }): Uint8Array =>
  new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

interface ArrayType {
  readonly BYTES_PER_ELEMENT: number;
  new (buffer: ArrayBuffer, byteOffset: number, length: number): object;
}

/** View little-endian `bytes` as elements, or copy them where they are not aligned. */
export function elementsIn(bytes: Uint8Array, array: ArrayType, shape: Shape): object {
  const { buffer, byteOffset } = bytes.byteOffset % array.BYTES_PER_ELEMENT ? new Uint8Array(bytes) : bytes;
  return new array(buffer as ArrayBuffer, byteOffset, sizeOf(shape));
}

export const fromBytes = <D extends DType>(dtype: D, shape: Shape, bytes: Uint8Array) =>
  ({ dtype, shape, data: elementsIn(bytes, ARRAYS[dtype], shape) }) as Tensor<D>;

/** Make a tensor of `values`. As in NumPy, an integer drops the fraction, and a boolean is whether it is not 0. */
export function tensorOf<D extends DType>(dtype: D, shape: Shape, values: ArrayLike<number>): Tensor<D> {
  const convert = {
    float32: () => new Float32Array(values),
    int64: () => BigInt64Array.from(Array.from(values), (value) => BigInt(Math.trunc(value))),
    bool: () => Uint8Array.from(values, (value) => Number(value !== 0)),
  };
  return { dtype, shape, data: convert[dtype]() } as Tensor<D>;
}

/** Return a tensor's elements as numbers, whatever its type. */
export const numbersOf = (tensor: Tensor): Float32Array | Float64Array | Uint8Array =>
  tensor.dtype === "int64" ? Float64Array.from(tensor.data, Number) : tensor.data;

export const mapTensors = (tensors: Tensors, change: (tensor: Tensor, name: string) => Tensor): Tensors =>
  new Map(Array.from(tensors, ([name, tensor]) => [name, change(tensor, name)]));

/** Change every tensor of a batch: its features, its labels and any predictions. */
export const mapBatch = ({ features, label, labels, predictions }: Batch, change: (part: Tensor) => Tensor): Batch => ({
  features: mapTensors(features, change),
  ...(labels ? { label, labels: mapTensors(labels, change) } : { label: change(label) }),
  ...(predictions && { predictions: change(predictions) }),
});

export function offsetsOf(lengths: readonly number[]): number[] {
  const offsets = [0];
  for (const length of lengths) offsets.push((offsets.at(-1) ?? 0) + length);
  return offsets;
}

/** Return each example's number of steps, which for a dense array is the length of its second axis. */
export const lengthsOf = (tensor: Tensor): number[] =>
  Array.from({ length: tensor.shape[0] ?? 0 }, (_, row) => lengthAt(tensor, row));

const lengthAt = ({ shape, sequences }: Tensor, row: number): number =>
  sequences ? (sequences.offsets[row + 1] ?? 0) - (sequences.offsets[row] ?? 0) : (shape[1] ?? 1);

/** Return the positions in a tensor's `data` at which a row starts and ends. */
export function spanOf({ shape, sequences }: Tensor, row: number): [start: number, end: number] {
  const width = sizeOf(shape.slice(sequences ? 2 : 1));
  const at = (index: number) => width * (sequences?.offsets[index] ?? index);
  return [at(row), at(row + 1)];
}

function bytesAt(tensor: Tensor, row: number): Uint8Array {
  const [start, end] = spanOf(tensor, row);
  return bytesOf({ data: tensor.data.subarray(start, end) });
}

export function joinBytes(parts: readonly Uint8Array[]): Uint8Array {
  const offsets = offsetsOf(parts.map(({ length }) => length));
  const bytes = new Uint8Array(offsets.at(-1) ?? 0);
  for (const [index, part] of parts.entries()) bytes.set(part, offsets[index]);
  return bytes;
}

/** Copy the examples at the positions `rows`, in that order. Sequences stay unpadded. */
export function select(batch: Batch, rows: ArrayLike<number>): Batch {
  const positions = Array.from(rows);
  return mapBatch(batch, (tensor) => {
    const [{ dtype, sequences }, shape] = [tensor, [positions.length, ...tensor.shape.slice(1)]];
    const bytes = joinBytes(positions.map((row) => bytesAt(tensor, row)));
    if (!sequences) return fromBytes(dtype, shape, bytes);
    const offsets = offsetsOf(positions.map((row) => lengthAt(tensor, row)));
    const steps = fromBytes(dtype, [offsets.at(-1) ?? 0, ...shape.slice(2)], bytes);
    return { ...steps, shape, sequences: { ...sequences, offsets } };
  });
}

/** Copy the examples at the positions `rows` as a batch, in which sequences are padded to the longest of them. */
export const take = (batch: Batch, rows: ArrayLike<number>): Batch => mapBatch(select(batch, rows), padded);

function padded(tensor: Tensor): Tensor {
  if (!tensor.sequences) return tensor;
  const [{ pad, least }, [rows = 0, , ...step]] = [tensor.sequences, tensor.shape];
  const shape = [rows, lengthsOf(tensor).reduce((longest, length) => Math.max(longest, length), least), ...step];
  const batch = tensorOf(tensor.dtype, shape, new Float64Array(sizeOf(shape)).fill(pad));
  for (let row = 0; row < rows; row++) bytesAt(batch, row).set(bytesAt(tensor, row));
  return batch;
}

/** Join the rows of `parts`, which must differ only in their number of rows. */
export function concatenate(parts: readonly [Tensor, ...Tensor[]]): Tensor {
  const rows = parts.reduce((sum, { shape }) => sum + (shape[0] ?? 0), 0);
  return fromBytes(parts[0].dtype, [rows, ...parts[0].shape.slice(1)], joinBytes(parts.map(bytesOf)));
}
