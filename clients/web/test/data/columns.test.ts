/** Raw records against the golden vectors, and through a table and a store. */

import { expect, test } from "vitest";
import type { Encodings } from "../../src/columns.ts";
import { categoryKey } from "../../src/data/cells.ts";
import { readExamples } from "../../src/data/examples.ts";
import { type Example, pack, unpack } from "../../src/data/packing.ts";
import type { DataLayout } from "../../src/data/records.ts";
import { encodeRecords, fitRecords, fitStored } from "../../src/data/stored.ts";
import { DataError } from "../../src/errors.ts";
import { examplesFor } from "../../src/pipeline/holdout.ts";
import { FRESH_STATE } from "../../src/pipeline/state.ts";
import { type Batch, numbersOf } from "../../src/tensors.ts";
import { each, type Named } from "../support/vectors.ts";

type Case = { encodings: Encodings; records: Example[]; expected: Named };

each<{ cell: string | number | boolean; key: string }>("columns", "keys", ({ cell, key }) => {
  expect(categoryKey(typeof cell === "boolean" ? Number(cell) : cell)).toBe(key);
});

each<Case>("columns", "records", ({ encodings, records, expected }) => {
  expect(Object.fromEntries(encodeRecords(records, encodings))).toStrictEqual(expected);
});

each<Case>("columns", "refused", ({ encodings, records }) => {
  expect(() => encodeRecords(records, encodings)).toThrow(DataError);
  expect(() => encodeRecords(records, encodings)).toThrow(/field "a"/);
});

const valuesOf = ({ features }: Batch) => [...features.values()].flatMap((tensor) => [...numbersOf(tensor)]);
const x = { shape: [] as number[], dtype: "float32", columns: null, limit: null } as const;

type Steps = { holdout: number; steps: { times: (string | number | null)[]; held: number[] }[] };

each<Steps>("columns", "holdouts", ({ holdout, steps }) => {
  const job = { features: { x }, labels: {}, holdout, holdout_by: "time" } as const;
  let state = FRESH_STATE;
  for (const { times, held } of steps) {
    const records = times.map((time, row) => ({ x: row, time }));
    const all = fitRecords(records, { ...job, holdout_time: { column: "time", format: "ymd" } });
    expect(valuesOf(examplesFor("evaluate", job, state, all).examples)).toEqual(held);
    const training = examplesFor("train", job, state, all);
    expect(valuesOf(training.examples)).toEqual([...times.keys()].filter((row) => !held.includes(row)));
    state = training.keptIn(state);
  }
});

const encoding: Encodings[string] = {
  dtype: "float32",
  rules: [
    { type: "number", column: "age", fill: 9, log: false, mean: 0, std: 1 },
    { type: "category", column: "town", values: ["New York"] },
  ],
};
const layout: DataLayout = { features: { x: { ...x, shape: [3], encoding } }, labels: {} };

test.each([
  "age,town\n1.5, new york\n?,Oslo\n",
  "Town;AGE\nNEW YORK;1,5\n;NA\n",
  ' age  town\n1.5 "New York" \n ?\tOslo\n',
])("the table %j is encoded", (text) => {
  expect(valuesOf(readExamples({ name: "mine", bytes: Buffer.from(text) }, layout))).toEqual([1.5, 0, 1, 9, 1, 0]);
});

test("a stored example may lack some columns, but not all", () => {
  const stored = (example: Example) => fitStored(unpack(pack(example)) ?? expect.unreachable(), layout);
  expect(valuesOf(stored({ town: "New York" }))).toEqual([9, 0, 1]);
  expect(valuesOf(stored({ age: null, town: new Date(0) }))).toEqual([9, 1, 0]);
  expect(() => stored({ pace: 1 })).toThrow('no field "age"');
});

test("an id of 64 bits keeps every digit", () => expect(categoryKey(9007199254740993n)).toBe("9007199254740993"));
