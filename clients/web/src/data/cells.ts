/**
 * What one raw cell means: a category, a number, a date or a gap.
 *
 * Every client must give the same answers to the bit, so nothing here rests on a locale, a time zone, or `Math.log`.
 */

import type { DateFormat } from "../columns.ts";
import type { Value } from "./records.ts";

/** The keys of the cells that stand for a missing value. */
export const GAPS = new Set(["", "?", "na", "n/a", "#n/a", "nan", "null"]);

const SPACES = /[\t-\r \x85\u1680\u2028\u2029\ufeff]+/g;
const CASED = /[A-Z\u00c0-\u02ff\u0370-\u0482\u048a-\u052f\u1e00-\u1fff]/g;
const DIGITS = /^(-?)0*(\d+)(?:(?:\.|,(?!\d{3}$))(\d+))?$/;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/;
const DATE =
  /^(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?:(?:t|,? )(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|([-+])(\d\d):?(\d\d)?)?)?$/;
/** The seconds from 1970 to the years 1 and 10000. */
const [FIRST, PAST_LAST] = [-62_135_596_800, 253_402_300_800];

/** Set aside a text's letter width, its stray spaces, and the case of its Latin, Greek and Cyrillic letters. */
function plain(cell: string): string {
  const spaced = cell.normalize("NFKC").replace(SPACES, " ").replace(/^ | $/g, "");
  const text = spaced.replace(CASED, (letter) => letter.toLowerCase()).replaceAll("ς", "σ");
  return text === "true" ? "1" : text === "false" ? "0" : text;
}

/** Return the spelling by which a category is looked up and an id is hashed. A number keeps four decimals. */
export function categoryKey(cell: Value): string {
  if (typeof cell === "number" && !Number.isInteger(cell)) {
    if (!Number.isFinite(cell)) return "";
    const digits = String(BigInt(Math.floor(Math.abs(cell) * 10_000 + 0.5))).padStart(5, "0");
    return categoryKey(`${cell < 0 ? "-" : ""}${digits.slice(0, -4)}.${digits.slice(-4).replace(/0{1,3}$/, "")}`);
  }
  if (typeof cell !== "string") return String(BigInt(cell));
  const text = plain(cell);
  const [whole, sign, digits, decimals = ""] = DIGITS.exec(text) ?? [];
  return whole ? `${sign}${digits}${/[1-9]/.test(decimals) ? `.${decimals}` : ""}` : text;
}

export const isGap = (cell: Value): boolean => (typeof cell === "string" ? GAPS.has(plain(cell)) : Number.isNaN(cell));

/** Return a cell's number, or NaN. Text must have a decimal point, and no grouping of thousands. */
export function numberIn(cell: Value): number {
  const number = typeof cell !== "string" ? Number(cell) : NUMBER.test(plain(cell)) ? Number(plain(cell)) : Number.NaN;
  return Number.isFinite(number) ? number : Number.NaN;
}

export interface Moment {
  /** The seconds since 1970 on the clock that the cell was written by. For a number, that is UTC. */
  readonly clock: number;
  /** How many seconds that clock is ahead of UTC, if the cell says. */
  readonly offset: number;
}

/** Return a cell's date and time, if it has one. Text that begins with the year suits every `format`. */
export function momentIn(cell: Value, format: DateFormat): Moment | undefined {
  const count = format.endsWith("seconds") ? numberIn(cell) / (format === "seconds" ? 1 : 1000) : Number.NaN;
  if (!Number.isNaN(count)) return count >= FIRST && count < PAST_LAST ? { clock: count, offset: 0 } : undefined;
  const match = typeof cell === "string" && DATE.exec(plain(cell));
  if (!match) return undefined;
  const [a = "", b = "", c = "", hours = 0, minutes = 0, seconds = 0, half, sign, ahead = 0, more = 0] = match.slice(1);
  const order = a.length === 4 ? "ymd" : format;
  const [year, month, day] = order === "dmy" ? [c, b, a] : order === "mdy" ? [c, a, b] : [a, b, c];
  const date = new Date(0);
  date.setUTCFullYear(+year, +month - 1, +day);
  if (year.length !== 4 || !+year || date.getUTCMonth() !== +month - 1 || date.getUTCDate() !== +day) return undefined;
  if (+hours > (half ? 12 : 23) || +minutes > 59 || +seconds >= 60) return undefined;
  const hour = half ? (+hours % 12) + (half === "pm" ? 12 : 0) : +hours;
  const offset = (+ahead * 3600 + +more * 60) * (sign === "-" ? -1 : 1);
  return { clock: date.getTime() / 1000 + hour * 3600 + +minutes * 60 + +seconds, offset };
}

/** Return sign(x) ln(1 + |x|), by the four operations that every platform rounds alike. */
export function log1p(value: number): number {
  let [mantissa, exponent, series] = [1 + Math.abs(value), 0, 0];
  for (; mantissa >= 2; exponent++) mantissa /= 2;
  const ratio = (mantissa - 1) / (mantissa + 1);
  for (let odd = 31; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1 / odd;
  return Math.sign(value) * (exponent * Math.LN2 + 2 * ratio * series);
}
