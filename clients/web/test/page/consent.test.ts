/** Which later jobs a visitor's consent covers. */

import { expect, test } from "vitest";
import { covers } from "../../page/shared/consent.ts";
import type { JobInfo } from "../../src/client/status.ts";

const CENTRAL = { mode: "central", clipNorm: 1, noiseMultiplier: 2, epsilon: 4, delta: 1e-6, releases: 5 };
const UNBOUNDED = { ...CENTRAL, epsilon: Infinity };

const job = ({ privacy = CENTRAL as object | null, sends = {}, columns = ["a", "b"], label = "y" }) =>
  ({
    manifest: { features: { x: { columns } }, labels: { [label]: {} } },
    privacy,
    sends: { stats: [], exampleCount: false, ...sends },
  }) as unknown as JobInfo;

test.each([
  ["no privacy", {}, { privacy: null }],
  ["a larger ε", {}, { privacy: { ...CENTRAL, epsilon: 5 } }],
  ["a larger δ", {}, { privacy: { ...CENTRAL, delta: 1e-5 } }],
  ["no budget", {}, { privacy: UNBOUNDED }],
  ["less noise, with no budget", { privacy: UNBOUNDED }, { privacy: { ...UNBOUNDED, noiseMultiplier: 1 } }],
  ["trust in the host", { privacy: { ...CENTRAL, mode: "local" } }, {}],
  ["a count of examples", {}, { sends: { exampleCount: true } }],
  ["a table's rows", {}, { sends: { tables: ["items.weight"] } }],
  ["another statistic", { sends: { stats: ["loss"] } }, { sends: { stats: ["loss", "seconds"] } }],
])("a job with %s asks again, and consent to it covers the stricter one", (_, strict, lax) => {
  expect([covers(job(strict), job(lax)), covers(job(lax), job(strict))]).toEqual([false, true]);
});

test.each([{ columns: ["a", "c"] }, { label: "z" }])("a job that reads %o asks again", (other) => {
  expect([covers(job({}), job({})), covers(job({}), job(other))]).toEqual([true, false]);
});
