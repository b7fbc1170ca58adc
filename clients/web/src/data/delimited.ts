/**
 * Turns a file's bytes into a table's header and cells, as people and spreadsheets really write them.
 *
 * `csv-parse` cuts the rows. This file finds the delimiter and the header, which may lie below a title, and numbers the
 * rows as a spreadsheet shows them, so that a message can point to one.
 */

import { bytesToHex } from "@noble/hashes/utils.js";
import { CsvError, parse } from "csv-parse/browser/esm/sync";
import { strFromU8, strToU8 } from "fflate";
import { DataError } from "../errors.ts";

const MAX_TITLE_ROWS = 100;
const MAX_CELL_LENGTH = 131_072;
const MAX_COLUMNS = 1_000_000;
const DELIMITERS = [",", ";", "\t", "|"];
const NUMBER_LIKE = /^[-+]?[\d.,]+(e[-+]?\d+)?$/i;
const JSON_LIKE = /^\s*(\{\s*["}]|\[\s*[[{"])/;
/** Joins a row's cells in memory, where a string for each would take ten times the file's size. No text holds it. */
const CELL_END = "\0";

interface Row {
  /** The row's number as a spreadsheet shows it. */
  readonly number: number;
  /** The cells, which may have white space around them. */
  readonly cells: readonly string[];
}

/** A row's number, and the offset of its first byte. */
interface Position {
  readonly number: number;
  readonly offset: number;
}

export interface Grid {
  readonly delimiter: string;
  readonly header: readonly string[];
  /** Yield the rows below the header that hold anything. The first call throws if any row is malformed. */
  rows(): Generator<Row>;
}

/** Find a table's header. `expected` are column names that help to tell it from a title above it. */
export function parseGrid(origin: string, text: string, expected: readonly string[]): Grid {
  const { bytes, delimiter, row: top, known } = findHeader(origin, text, expected);
  // numpy.savetxt writes its header as a comment.
  const header = top.cells.map((name, column) => (column ? name : name.replace(/^# /, "")).trim());
  while (header.at(-1) === "") header.pop();

  function readBody(limit = Infinity) {
    const body: { number: number; joined: string }[] = [];
    eachRow(origin, bytes, delimiter, top, limit + 1, (row) => {
      if (row.number === top.number) return;
      checkWidth(origin, row, header.length);
      body.push({ number: row.number, joined: row.cells.join(CELL_END) });
    });
    return body;
  }

  // Text with none of the expected columns may be a sentence that has commas, and is then not short of rows or cells.
  const mayBeProse = !known && expected.length > 0;
  try {
    if (!readBody(1).length) {
      throw new DataError(`${origin} has no rows below its header, on row ${top.number}. Add the examples.`);
    }
  } catch (error) {
    throw mayBeProse && error instanceof DataError ? notATable(origin, text) : error;
  }

  let body: ReturnType<typeof readBody> | undefined;
  function* rows(): Generator<Row> {
    body ??= readBody();
    for (const { number, joined } of body) yield { number, cells: joined.split(CELL_END) };
  }
  return { delimiter, header, rows };
}

/** Find the first row, under any delimiter, with the most expected names and then with the most words. */
function findHeader(origin: string, text: string, expected: readonly string[]) {
  const wanted = new Set(expected.map(folded));
  const faults: unknown[] = [];

  function bestIn(bytes: Uint8Array, delimiters: readonly string[], needsUsualWidth = false) {
    const candidates: { delimiter: string; row: Row & Position; known: number; words: number }[] = [];
    for (const delimiter of delimiters) {
      try {
        eachRow(origin, bytes, delimiter, { number: 1, offset: 0 }, MAX_TITLE_ROWS + 1, (row) => {
          const names = row.cells.filter((cell) => !isBlank(cell)).map(folded);
          const known = new Set(names.filter((name) => wanted.has(name))).size;
          const words = names.filter((name) => !NUMBER_LIKE.test(name)).length;
          if (names.length > 1) candidates.push({ delimiter, row, known, words });
        });
      } catch (fault) {
        faults.push(fault); // Under the wrong delimiter, a sound file can seem to leave a quote open.
      }
    }
    const widths = candidates.slice(candidates.length / 2).map(({ row }) => row.cells.length);
    const usual = widths.sort((a, b) => a - b)[Math.floor(widths.length / 2)];
    const [first] = candidates
      .filter(({ row }) => !needsUsualWidth || row.cells.length === usual)
      .sort((a, b) => b.known - a.known || b.words - a.words || a.row.number - b.row.number);
    return first && { ...first, bytes };
  }

  let best = bestIn(strToU8(text), DELIMITERS);
  // Words have spaces between them too, so spaces separate the columns only where they do so better than all else.
  if ((best?.known ?? 0) < wanted.size) {
    const trimmed = text.replace(/^[ \t]*(# +)?|(?<![ \t])[ \t]+$/gm, "");
    const tabbed = trimmed.replace(/(?<=^|[ \t])("[^"]*")+|[ \t]+/gm, (part, isQuoted) => (isQuoted ? part : "\t"));
    const spaced = bestIn(strToU8(tabbed), ["\t"], true);
    if (spaced && spaced.known > (best?.known ?? 0)) best = spaced;
  }
  if (!best?.known && JSON_LIKE.test(text)) throw notATable(origin, text);
  if (best) return best;
  if (faults.length) throw faults[0];
  if (isBlank(text)) throw new DataError(`${origin} is empty. It needs a header row, and a row for each example.`);
  throw notATable(origin, text);
}

/** Thrown through the parser to stop it early, since its own limit would count blank rows too. */
const ENOUGH = new Error("enough rows have been read");

/** Visit up to `limit` of the rows that hold anything, from `start` on. */
function eachRow(
  origin: string,
  bytes: Uint8Array,
  delimiter: string,
  start: Position,
  limit: number,
  visit: (row: Row & Position) => void,
): void {
  let [{ number, offset }, visited] = [start, 0];
  const fault = (problem: string) => new DataError(`${origin}, row ${number}: ${problem}`);
  const openQuote = () => fault("a quote is never closed, or a cell is huge. Close or remove it.");
  try {
    parse(bytes.subarray(start.offset), {
      delimiter,
      record_delimiter: "\n",
      ltrim: true,
      relax_quotes: true,
      relax_column_count: true,
      ignore_last_delimiters: MAX_COLUMNS + 1,
      on_record(cells, { bytes: end }) {
        if (cells.length > MAX_COLUMNS) throw fault("there are over a million columns. Use an npz.");
        if (cells.some((cell) => cell.length > MAX_CELL_LENGTH)) throw openQuote();
        const row = { number, offset, cells: unquoted(cells, bytes.subarray(offset, start.offset + end)) };
        if (!row.cells.every(isBlank)) {
          visit(row);
          if (++visited >= limit) throw ENOUGH;
        }
        [number, offset] = [number + 1, start.offset + end];
        return null;
      },
    });
  } catch (error) {
    if (error !== ENOUGH) throw error instanceof CsvError ? openQuote() : error;
  }
}

/**
 * Drop the quotes that the parser leaves on a cell which goes on after them, such as `"Weight" (kg)`. Its `rtrim` would
 * refuse that cell. Where the row's `source` has three quotes together, a cell's text may itself begin with one.
 */
function unquoted(cells: string[], source: Uint8Array): string[] {
  if (!cells.some((cell) => cell[0] === '"')) return cells;
  const leftOver = strFromU8(source).includes('"""') ? /^"(.*)"(?=\s+$)/s : /^"(.*)"/s;
  return cells.map((cell) => cell.replace(leftOver, "$1"));
}

function checkWidth(origin: string, { number, cells }: Row, width: number): void {
  const isShort = cells.length < width;
  if (!isShort && cells.slice(width).every(isBlank)) return;
  const fix = isShort ? "Add what is missing, or remove the row" : "Put quotes around cells that hold the separator";
  throw new DataError(
    `${origin}, row ${number}: the header has ${width} cells, but this row has ${cells.length}. ${fix}.`,
  );
}

function notATable(origin: string, text: string): DataError {
  const problem = JSON_LIKE.test(text) ? "is JSON, and is not a table" : "is not a table";
  return new DataError(
    `${origin} ${problem}. Choose a file whose columns have commas, semicolons, tabs or spaces between them.`,
  );
}

/**
 * Decode a file as UTF-16 if its byte-order mark says so, as UTF-8 if all of it is valid, and otherwise as Windows-1252.
 * Line ends become line feeds, and accents join their letters.
 *
 * The platform's strict decoder decides, since the detectors on npm guess from statistics and misread short tables.
 * React Native needs a `TextDecoder` polyfill, with UTF-16 and Windows-1252 if such files are to be read.
 */
export function decodeText(origin: string, bytes: Uint8Array): string {
  const unicode = { fffe: "utf-16le", feff: "utf-16be" }[bytesToHex(bytes.subarray(0, 2))] ?? "utf-8";
  const damaged = new DataError(`${origin} is damaged, or is not a table. Choose a CSV file in UTF-8, or an npz.`);
  let text: string;
  try {
    text = new TextDecoder(unicode, { fatal: true }).decode(bytes);
  } catch {
    // Unless it is streaming, Node takes this encoding for Latin-1, and loses the euro sign and curly quotes.
    text = new TextDecoder("windows-1252").decode(bytes, { stream: true });
    if (/[\x80-\x9f]/.test(text)) throw damaged; // These stand for bytes that Windows-1252 leaves undefined.
  }
  if (text.includes("\0")) throw damaged;
  return text.replace(/\r\n?/g, "\n").normalize("NFC");
}

/** Reduce a name to what is left once letter case, letter width and stray spaces are set aside. */
export const folded = (name: string): string =>
  // Upper case comes last, so that ß matches SS.
  name.normalize("NFKC").toLowerCase().toUpperCase().replace(/\s+/g, " ").trim();

const isBlank = (cell: string): boolean => !cell.trim();
