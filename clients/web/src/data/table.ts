/** A table as a source of examples: its columns by name, and its cells as numbers with a decimal point or comma. */

import { columnsIn } from "../columns.ts";
import { DataError } from "../errors.ts";
import { storedNames } from "../specs.ts";
import { isGap } from "./cells.ts";
import { folded, type Grid, parseGrid } from "./delimited.ts";
import { type DataLayout, type Field, inputWithoutColumns, listed, quoted, type Records, refuse } from "./records.ts";

const MISSING = new Set(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]);

export function readTable(origin: string, text: string, { features, labels }: DataLayout): Records {
  const [inputs, labelNames] = [Object.keys(features), storedNames(labels)];
  const unnamed = inputWithoutColumns(features);
  if (unnamed) {
    throw new DataError(
      `${origin} is a table, and the job does not name the columns that make its input ${quoted(unnamed)}. ` +
        `Choose an npz with the arrays ${listed([...new Set([...inputs, ...labelNames])])}, ` +
        `or ask whoever runs the job to list the columns under inputs.${unnamed}.columns.`,
    );
  }
  const named = Object.values(features).flatMap(({ columns, encoding }) => columns ?? columnsIn(encoding));
  const table = new Table(origin, text, [...labelNames, ...named]);
  // A single value is in the column of its own name, or in the only one that there is.
  const others = table.columnsBesides(labelNames);
  const columnOf = (name: string) => (others.length === 1 && inputs.length === 1 ? others : [name]);
  return {
    label: (name, classes) => table.label(name, classes ?? []),
    feature: (name) => table.feature(features[name]?.columns ?? columnOf(name)),
    cells: (name) => table.cells(name),
    amounts: (name) => table.amounts(name),
  };
}

/** A table whose columns are found by name, in any order and any letter case. */
class Table {
  readonly #origin: string;
  readonly #grid: Grid;
  readonly #columnsByName = new Map<string, number[]>();
  readonly #rowNumbers: readonly number[];
  /** The decimal mark of the whole file, so that a column of `1,250` is settled by a `0,5` in another. */
  readonly #mark: Mark | undefined;

  /** `needed` names the columns that the table must have, by which its header is found. */
  constructor(origin: string, text: string, needed: readonly string[]) {
    this.#origin = origin;
    this.#grid = parseGrid(origin, text, needed);
    for (const [column, name] of this.#grid.header.map(folded).entries()) {
      const namesakes = this.#columnsByName.get(name) ?? [];
      namesakes.push(column);
      this.#columnsByName.set(name, namesakes);
    }
    // This comes first, since a wrong file is better told by its columns than by a fault in its rows.
    this.#require(needed);
    let last: readonly string[] = [];
    this.#rowNumbers = Array.from(this.#grid.rows(), ({ number, cells }) => {
      last = cells;
      return number;
    });
    this.#mark = provenMark(this.#grid.rows(), this.#grid.header.length);
    if (this.#endsWithTotals(last)) {
      const problem = "it holds the totals of the rows above, and is no example";
      throw new DataError(`${origin}, row ${this.#rowNumbers.at(-1)}: ${problem}. Remove it.`);
    }
  }

  /** List the other columns that have a name. The index that pandas writes has none. */
  columnsBesides(names: readonly string[]): string[] {
    const taken = names.map((name) => this.#find(name));
    return this.#grid.header.filter((other, column) => other && !taken.includes(column));
  }

  feature(names: readonly string[]): Field<number> {
    this.#require(names);
    return this.#numbers(names.map((name) => this.#find(name)));
  }

  cells(name: string): Field<string> {
    this.#require([name]);
    return this.#cells(this.#find(name));
  }

  amounts(name: string): Field<number> {
    const cells = this.cells(name);
    this.#refuseNumbers(cells, isGap);
    return { ...cells, data: Array.from(cells.data, (cell) => this.#number(cell)) };
  }

  label(name: string, classes: readonly string[]): Field {
    const column = this.#find(name);
    const cells = this.#text(column, classes);
    if (classes.some((known) => Number.isFinite(readNumber(known)))) return cells;
    const numerals = Array.from(cells.data).filter((cell) => Number.isFinite(this.#number(cell)));
    return numerals.length > cells.data.length / 2 ? this.#numbers([column]) : cells;
  }

  /** Whether each number in the last row is its column's sum, and two are too large to be so by chance. */
  #endsWithTotals(last: readonly string[]): boolean {
    const columns = this.#grid.header
      .map((_, position) => ({ position, total: this.#number(last[position] ?? ""), sum: 0, peak: 0 }))
      .filter(({ total }) => Number.isFinite(total));
    const couldBeTotal = ({ total, peak }: (typeof columns)[number]) => Math.abs(total) > 2.5 * peak;
    for (const { number, cells } of this.#grid.rows()) {
      if (number === this.#rowNumbers.at(-1)) break;
      for (const column of columns) {
        const value = this.#number(cells[column.position] ?? "");
        if (!Number.isFinite(value)) continue;
        column.sum += value;
        column.peak = Math.max(column.peak, Math.abs(value));
      }
      if (columns.filter(couldBeTotal).length < 2) return false; // Most tables show this within a few rows.
    }
    // A spreadsheet rounds what it shows.
    const areSums = columns.every(({ sum, total }) => Math.abs(total - sum) <= 1e-3 * Math.abs(total) + 1e-6);
    return areSums && columns.filter((column) => column.peak > 0 && couldBeTotal(column)).length >= 2;
  }

  #require(needed: readonly string[]): void {
    const missing = needed.filter((name) => !this.#columnsByName.has(folded(name)));
    if (!missing.length) return;
    const present = this.#grid.header.filter(Boolean);
    const numerals = present.filter((name) => Number.isFinite(readNumber(name.replaceAll(",", "."))));
    const fix =
      numerals.length < present.length / 2
        ? `It has ${listed(present)}. Rename them, or choose another file.`
        : "If it has no header row, add one that names the columns.";
    throw new DataError(`${this.#origin} has no column${missing.length > 1 ? "s" : ""} ${listed(missing)}. ${fix}`);
  }

  #find(name: string): number {
    const alike = this.#columnsByName.get(folded(name)) ?? [];
    const exact = alike.filter((column) => this.#grid.header[column] === name);
    const [first = 0, second] = exact.length ? exact : alike;
    if (second === undefined) return first;
    const problem = `columns ${first + 1} and ${second + 1} are both named ${quoted(name)}`;
    throw new DataError(`${this.#origin}: ${problem}. Rename one.`);
  }

  #cells(column: number): Field<string> {
    const data = Array.from(this.#grid.rows(), ({ cells }) => cells[column]?.trim() ?? "");
    return this.#field([column], data);
  }

  /** Read a column as text. `allowed` lists words that would otherwise mean a missing value. */
  #text(column: number, allowed: readonly string[] = []): Field<string> {
    const field = this.#cells(column);
    const isMissing = (cell: string) => MISSING.has(cell) && !allowed.includes(cell);
    refuse(field, isMissing, "is a missing value. Fill it in, or remove the row.");
    refuse(field, (cell) => cell.includes("\n"), "runs over several lines. Look for a stray quote.");
    return field;
  }

  #numbers(columns: readonly number[]): Field<number> {
    const data = new Float64Array(this.#rowNumbers.length * columns.length);
    let position = 0;
    for (const { cells } of this.#grid.rows()) {
      for (const column of columns) {
        const cell = cells[column] ?? "";
        const value = this.#number(cell);
        if (!Number.isFinite(value) || this.#isAmbiguous(cell)) this.#refuseNumbers(this.#text(column));
        data[position++] = value;
      }
    }
    return this.#field(columns, data);
  }

  /** Read a cell as a number. Japanese and Chinese keyboards type digits at full width. */
  #number(cell: string): number {
    const value = readNumber(cell, this.#mark);
    return Number.isNaN(value) ? readNumber(cell.replace(/[０-９]/g, folded), this.#mark) : value;
  }

  #isAmbiguous(cell: string): boolean {
    // Where semicolons separate the columns, a point may well group thousands.
    return !this.#mark && (cell.includes(",") || (this.#grid.delimiter === ";" && cell.includes(".")));
  }

  #refuseNumbers(cells: Field<string>, isAllowed?: (cell: string) => boolean): void {
    const written = this.#mark === "," ? " with a decimal comma, as the others have" : "";
    const isWrong = (cell: string) => !Number.isFinite(this.#number(cell)) && !isAllowed?.(cell);
    refuse(cells, isWrong, `is not a number${written}. Correct it, or remove the row.`);
    const fix = "Save the file without thousands separators, or with four decimals.";
    refuse(cells, (cell) => this.#isAmbiguous(cell), `could have decimals or thousands. ${fix}`);
  }

  #field<V extends number | string>(columns: readonly number[], data: ArrayLike<V>): Field<V> {
    const names = columns.map((column) => this.#grid.header[column] ?? "");
    const place = (position?: number): string => {
      if (position === undefined) return `${this.#origin}, column${names.length > 1 ? "s" : ""} ${listed(names)}`;
      const row = this.#rowNumbers[Math.floor(position / names.length)];
      return `${this.#origin}, row ${row}, column ${quoted(names[position % names.length] ?? "")}`;
    };
    return { shape: [this.#rowNumbers.length, columns.length], data, place };
  }
}

type Mark = "." | ",";

const VOTES_PER_COLUMN = 20;
const PLAIN = /^-?\d+(\.\d+)?$/;
const SWITCHES = new Map([
  ["true", 1],
  ["false", 0],
]);

function notation(mark: Mark, otherMark: Mark) {
  const group = `[${otherMark}'’ \u00a0\u202f]`;
  const whole = `(?:\\d+|[1-9]\\d{0,2}(?:${group}\\d{3})+)`;
  return {
    number: new RegExp(`^[-+]?(?:${whole}(?:[${mark}]\\d*)?|[${mark}]\\d+)(?:e[-+]?\\d+)?$`, "i"),
    groups: new RegExp(group, "g"),
  };
}

const NOTATIONS = { ".": notation(".", ","), ",": notation(",", ".") };

/** Read a cell as a number, or return NaN. Thousands may be grouped, and TRUE and FALSE are 1 and 0. */
export function readNumber(cell: string, mark: Mark = "."): number {
  if (mark === "." && PLAIN.test(cell)) return Number(cell);
  const { number, groups } = NOTATIONS[mark];
  const text = cell.trim().replaceAll("\u2212", "-");
  if (!number.test(text)) return SWITCHES.get(text.toLowerCase()) ?? Number.NaN;
  return Number(text.replace(groups, "").replace(",", "."));
}

/** Find the decimal mark of most cells that can be read in one way only: `0,25` and `1.5` can, and `1,250` cannot. */
function provenMark(rows: Iterable<{ readonly cells: readonly string[] }>, width: number): Mark | undefined {
  const columns = Array.from({ length: width }, (): Mark[] => []);
  for (const { cells } of rows) {
    columns.forEach((votes, column) => {
      const mark = votes.length < VOTES_PER_COLUMN && onlyMark(cells[column] ?? "");
      if (mark) votes.push(mark);
    });
  }
  const votes = columns.flat();
  const lead = votes.reduce((sum, mark) => sum + (mark === "." ? 1 : -1), 0);
  if (lead === 0) return votes[0];
  return lead > 0 ? "." : ",";
}

function onlyMark(cell: string): Mark | undefined {
  if (!/[.,]/.test(cell)) return undefined;
  const readings = ([".", ","] as const).filter((mark) => !Number.isNaN(readNumber(cell, mark)));
  return readings.length === 1 ? readings[0] : undefined;
}
