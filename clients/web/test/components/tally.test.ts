import { expect } from "vitest";
import { Encoding } from "../../src/columns.ts";
import { Tally } from "../../src/components/tally.ts";
import { encode } from "../../src/data/encoding.ts";
import type { Records } from "../../src/data/records.ts";
import { PrivateScores, scoreVector } from "../../src/privacy/scores.ts";
import { numbersOf, type Tensor, tensorOf } from "../../src/tensors.ts";
import { batchIn, each, expectTensors, type Named } from "../support/vectors.ts";

each<{ encoding: unknown; cells: (string | number)[]; expected: Tensor }>("analytics", "cells", (given) => {
  const field = { shape: [given.cells.length], data: given.cells, place: () => "A cell" };
  const { data } = encode({ cells: () => field } as unknown as Records, Encoding.parse(given.encoding));
  expect(Array.from(data)).toEqual(Array.from(numbersOf(given.expected)));
});

each<{ args: unknown; cells: Tensor; counts: Tensor }>("analytics", "tallies", async ({ args, cells, counts }) => {
  const context = { examples: batchIn({ features: { cells }, labels: {} }), advance: async () => {} };
  expectTensors((await new Tally(args).execute({ tensors: new Map() }, context)).tensors, { counts }, 1e-6);
});

each<{ terms: unknown; totals: Named; examples: number; vector: Tensor }>("analytics", "scores", (given) => {
  const totals = Object.entries(given.totals).map(
    ([name, { data }]) => [name, data as unknown as Float64Array] as const,
  );
  const vector = scoreVector(PrivateScores.parse(given.terms), new Map(totals), given.examples);
  expectTensors(new Map([["", tensorOf("float32", [vector.length], vector)]]), { "": given.vector }, 1e-6);
});
