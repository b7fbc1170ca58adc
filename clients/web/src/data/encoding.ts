/** Applying a job's rules to the columns of raw records. */

import { sha256 } from "@noble/hashes/sha2.js";
import { strToU8 } from "fflate";
import { type Encoding, NO_AMOUNT, placesOf, type Rule, type TimeColumn, widthOf } from "../columns.ts";
import { sizeOf } from "../tensors.ts";
import { categoryKey, GAPS, isGap, log1p, type Moment, momentIn, numberIn } from "./cells.ts";
import { checkSize, type Field, fault, type Records, refuse } from "./records.ts";

const LARGEST_FLOAT = 3.4028234663852886e38;
/** Each category's places by key. A store encodes one example at a time, and should not list them for each. */
const vocabularies = new WeakMap<Rule, Map<string, number>>();

/** Return an input, with a row for each record. */
export function encode(records: Records, encoding: Encoding): Field<number> {
  const [parts, places] = [encoding.rules.flatMap((rule) => applied(records, rule)), encoding.rules.flatMap(placesOf)];
  const [rows, width] = [parts[0]?.length ?? 0, widthOf(encoding)];
  checkSize("The encoded data", 4 * rows * width);
  const data = new (encoding.dtype === "int64" ? Int32Array : Float32Array)(rows * width);
  let start = 0;
  for (const [index, part] of parts.entries()) {
    const count = encoding.dtype === "float32" && places[index];
    for (const [row, value] of part.entries()) data[row * width + start + (count ? value : 0)] = count ? 1 : value;
    start += count || 1;
  }
  return { shape: encoding.dtype === "int64" && width === 1 ? [rows] : [rows, width], data, place: () => "An input" };
}

/** Return a number for each record by which the later is the greater. A gap is earlier than any time. */
export function timesIn(records: Records, rule: TimeColumn): number[] {
  const field = cellsIn(records, rule.column);
  const times = Array.from(field.data, (cell) => {
    const moment = momentIn(cell, rule.format);
    return moment ? moment.clock - moment.offset : isGap(cell) ? -Infinity : numberIn(cell);
  });
  refuse(field, (_, row) => Number.isNaN(times[row]), notADate(rule));
  return times;
}

function cellsIn(records: Records, column: string): Field {
  const field = records.cells(column);
  if (!field.lengths && sizeOf(field.shape.slice(1)) === 1) return field;
  throw fault(field, "has several values for an example, but this job reads one there. Store one.");
}

/** Return each amount or place that a rule gives, for every row. */
function applied(records: Records, rule: Rule): number[][] {
  if (rule.type === "number") return [standardised(records, rule)];
  const field = cellsIn(records, rule.column);
  if (rule.type === "hash") return [Array.from(field.data, (cell) => bucket(categoryKey(cell), rule.buckets))];
  if (rule.type === "cell") {
    const rows = Array.from(field.data, (cell) => described(cell, rule.bytes));
    return placesOf(rule).map((_, at) => rows.map((row) => row[at] ?? 0));
  }
  if (rule.type === "category") {
    const places = vocabularies.get(rule) ?? new Map(rule.values.map((value, at) => [categoryKey(value), at + 1]));
    vocabularies.set(rule, places);
    return [Array.from(field.data, (cell) => places.get(categoryKey(cell)) ?? 0)];
  }
  const moments = Array.from(field.data, (cell) => momentIn(cell, rule.format));
  refuse(field, (cell, row) => !moments[row] && !isGap(cell), notADate(rule));
  return rule.parts.map((part) => moments.map((moment) => (moment ? partsOf(moment)[part] : 0)));
}

function standardised(records: Records, { column, fill, clip, log, mean, std }: Rule & { type: "number" }): number[] {
  const field = records.amounts?.(column) ?? cellsIn(records, column);
  const isWrong = (cell: string | number | bigint) => Number.isNaN(numberIn(cell)) && !isGap(cell);
  refuse(field, isWrong, "is not a finite number such as 1250.5. Correct it, or remove the row.");
  if (fill === undefined) refuse(field, isGap, "is a missing value. Fill it in, or remove the row.");
  const values = Array.from(field.data, (cell) => {
    const filled = isGap(cell) ? (fill ?? 0) : numberIn(cell);
    // An app may hold a number as float32 or as float64, and both must give the same bits.
    const narrow = Math.fround(within(filled, -LARGEST_FLOAT, LARGEST_FLOAT));
    const clipped = clip ? within(narrow, ...clip) : narrow;
    return Math.fround(((log ? log1p(clipped) : clipped) - mean) / std) + 0; // Adding zero turns -0 into 0.
  });
  refuse(
    field,
    (_, row) => !Number.isFinite(values[row]),
    "is too large for the model. Correct it, or remove the row.",
  );
  return values;
}

const within = (value: number, low: number, high: number): number => Math.min(Math.max(value, low), high);

/** Return a cell's kind (a gap, text, a whole number or a fraction), its amount, its hash and its first bytes. */
function described(cell: string | number | bigint, bytes: number): number[] {
  const key = isGap(cell) ? "" : categoryKey(cell);
  const number = Number.isNaN(numberIn(cell)) ? numberIn(key) : numberIn(cell); // A key has no decimal comma.
  const amount = !Number.isFinite(number) ? NO_AMOUNT : Math.fround(within(number, NO_AMOUNT / 2, -NO_AMOUNT / 2)) + 0;
  const kind = amount === NO_AMOUNT ? Number(key !== "") : 2 + Number(amount % 1 !== 0);
  return [kind, amount, bucket(key, 2 ** 24), ...strToU8(key).subarray(0, bytes)];
}

function bucket(key: string, buckets: number): number {
  const digest = sha256(strToU8(key));
  return GAPS.has(key) ? 0 : 1 + (new DataView(digest.buffer, digest.byteOffset).getUint32(0, true) % (buckets - 1));
}

function partsOf({ clock }: Moment) {
  const date = new Date(1000 * Math.floor(clock));
  const [year, month] = [(date.getUTCFullYear() - 2020) / 10, date.getUTCMonth() + 1];
  return { year, month, day: date.getUTCDate(), weekday: date.getUTCDay() || 7, hour: date.getUTCHours() + 1 };
}

function notADate({ format }: TimeColumn): string {
  const others: Record<string, string> = { ymd: "", dmy: " or 31/01/2024", mdy: " or 01/31/2024" };
  const other = others[format] ?? ` or a number of ${format} since 1970`;
  return `is not a date such as 2024-01-31 18:30${other}. Correct it, or remove the row.`;
}
