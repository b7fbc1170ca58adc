/**
 * A job's examples among those of an `ExampleStore`.
 *
 * A store outlives an app's versions, and serves many jobs. So an example that lacks a field of the job, or whose shape
 * or value does not fit it, is no mistake: it is left out, and stays in the store for another job. Where the job
 * encodes raw columns, one that an example lacks is a gap, unless the example has none of them. An app's own list of
 * records is read by the same rules, and all of it must fit.
 */

import { columnsIn, Encodings, encodingsOf, widthOf } from "../columns.ts";
import { DataError } from "../errors.ts";
import type { Feature, Label } from "../specs.ts";
import {
  type Batch,
  batchOf,
  bytesOf,
  fromBytes,
  joinBytes,
  labelsOf,
  lengthsOf,
  type Tensor,
  type Tensors,
} from "../tensors.ts";
import { folded } from "./delimited.ts";
import { toBatch } from "./examples.ts";
import { type Example, fieldsIn } from "./packing.ts";
import { type DataLayout, type Field, fault, isNumeric, type Numeric, quoted, type Values } from "./records.ts";
import { ragged } from "./sequences.ts";

/** Fit one example by the rules for any data, or throw a `DataError` that says why it is not the job's. */
export function fitStored(fields: ReadonlyMap<string, Values>, layout: DataLayout): Batch {
  let byFolded: Map<string, Values | undefined> | undefined;

  /** Find a field as a table's column is found: by its name, or else by the only one that differs in letter case. */
  function find(name: string): Values | undefined {
    if (fields.has(name)) return fields.get(name);
    if (!byFolded) {
      byFolded = new Map();
      for (const [own, values] of fields) byFolded.set(folded(own), byFolded.has(folded(own)) ? undefined : values);
    }
    return byFolded.get(folded(name));
  }

  function field(name: string): Field {
    const values = find(name);
    if (!values) throw new DataError(`An example has no field ${quoted(name)}.`);
    return { shape: [1, ...values.shape], data: values.data, place: () => placeOf(name) };
  }

  function numeric(name: string): Field<Numeric> {
    const found = field(name);
    if (isNumeric(found)) return found;
    throw fault(found, "holds text, but the model reads numbers.");
  }

  function single(name: string): Numeric {
    const found = numeric(name);
    if (found.data.length === 1) return found.data[0] as Numeric;
    throw fault(found, "holds several numbers, but this job reads a single one there.");
  }

  const hasVector = (name: string, columns: readonly string[]) =>
    !columns.every(find) && Boolean(find(name)?.shape.length);

  /** An input comes from the columns that the job names, or else from a field of its own name. */
  function feature(name: string): Field<Numeric> {
    const columns = layout.features[name]?.columns;
    if (!columns?.length || hasVector(name, columns)) return numeric(name);
    const place = (position = 0) => field(columns[position] as string).place();
    return { shape: [1, columns.length], data: columns.map(single), place };
  }

  const raw = rawColumns(layout);
  if (raw.length && !raw.some(find)) field(raw[0] as string);
  const cells = (name: string) => (find(name) ? field(name) : { shape: [1], data: [""], place: () => placeOf(name) });
  return toBatch({ label: field, feature, hasVector, cells }, layout);
}

const placeOf = (name: string): string => `An example's field ${quoted(name)}`;

const rawColumns = (layout: DataLayout): string[] => Object.values(encodingsOf(layout)).flatMap(columnsIn);

export const isRecordList = (rows: unknown): rows is readonly Example[] => Array.isArray(rows);

/** Fit a list with an object for each example to a job, or throw a `DataError` that names the first misfit. */
export function fitRecords(records: readonly Example[], layout: DataLayout): Batch {
  const names = new Set([...new Set(records.flatMap((record) => Object.keys(Object(record))))].map(folded));
  const unknown = rawColumns(layout).find((column) => !names.has(folded(column)));
  if (unknown) throw new DataError(`No record has the field ${quoted(unknown)}. Add it, as null where it is missing.`);
  const fitted = records.map((record, row) => {
    try {
      return fitStored(fieldsIn(record), layout);
    } catch (error) {
      throw error instanceof DataError ? new DataError(`Record ${row}, counting from 0: ${error.message}`) : error;
    }
  });
  return stacked(fitted, layout);
}

/** Make a model's inputs of raw records, given a promoted model's `encodings`, or the JSON that `export` writes. */
export function encodeRecords(records: readonly Example[], encodings: Encodings | undefined): Tensors {
  const entries = Object.entries(Encodings.safeParse(encodings).data ?? {});
  if (!entries.length) throw new DataError("The model has no encoding of raw records. Give it a map of tensors.");
  const features = entries.map(([name, encoding]) => {
    const [{ dtype }, width] = [encoding, widthOf(encoding)];
    return [
      name,
      { dtype, shape: dtype === "int64" && width === 1 ? [] : [width], encoding, columns: null, limit: null },
    ];
  });
  return fitRecords(records, { features: Object.fromEntries(features), labels: {} }).features;
}

/** Join fitted examples into one batch, which has the layout's shapes even if there are none. */
export function stacked(examples: readonly Batch[], layout: DataLayout): Batch {
  const stack = (spec: Feature | Label, pick: (example: Batch) => Tensor | undefined) => {
    const rows = examples.map((example) => pick(example) as Tensor);
    const bytes = joinBytes(rows.map(bytesOf));
    if (spec.pad === undefined) return fromBytes(spec.dtype, [rows.length, ...spec.shape], bytes);
    const values = fromBytes(spec.dtype, [rows.reduce((size, { data }) => size + data.length, 0)], bytes);
    return ragged(values, rows.flatMap(lengthsOf), spec, layout);
  };
  const all = (specs: DataLayout["features" | "labels"], part: (example: Batch) => Tensors) =>
    new Map(Object.entries(specs).map(([name, spec]) => [name, stack(spec, (example) => part(example).get(name))]));
  const batch = batchOf(
    all(layout.features, ({ features }) => features),
    all(layout.labels, (example) => labelsOf(example, layout)),
  );
  return examples[0]?.times ? { ...batch, times: examples.flatMap(({ times = [] }) => times) } : batch;
}
