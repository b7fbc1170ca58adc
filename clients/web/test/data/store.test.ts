/** `ExampleStore` in a real folder, by itself and as a device's data. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buildSync } from "esbuild";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import type { Example } from "../../src/data/packing.ts";
import type { DataLayout } from "../../src/data/records.ts";
import { type ExampleLimits, ExampleStore } from "../../src/data/store.ts";
import { exampleFolder } from "../../src/platforms/node.ts";
import { numbersOf, type Tensor, take } from "../../src/tensors.ts";
import { type Fault, reportIn, setUp } from "../support/host.ts";

const GOLDEN = new URL("../golden/examples-v1", import.meta.url);
let [root, folder] = ["", ""];

beforeEach(() => {
  root = mkdtempSync(join(tmpdir(), "examples-"));
  folder = join(root, "store");
  vi.spyOn(console, "warn").mockImplementation(() => {});
});

afterEach(() => {
  vi.useRealTimers();
  rmSync(root, { recursive: true });
});

const open = (limits?: ExampleLimits) => new ExampleStore(exampleFolder(folder), limits);
const onDisk = () => readdirSync(folder).map((name) => readFileSync(join(folder, name), "latin1"));

const job = (x: object = {}, classes = ["sit", "walk"]) =>
  ({
    features: { x: { shape: [2], dtype: "float32", ...x } },
    labels: { y: { shape: [], dtype: "int64", kind: "index", class_count: 2, classes } },
  }) as unknown as DataLayout;

async function rowsFor(store: ExampleStore, layout = job()): Promise<number[][]> {
  const { features, label } = await store.examples(layout);
  const x = Array.from(numbersOf(features.get("x") as Tensor));
  return Array.from(numbersOf(label), (y, row) => [...x.slice(2 * row, 2 * row + 2), y]);
}

test("sequences are padded by batch, and one past the limit is left out", async () => {
  const store = open();
  for (const x of [[1], [2, 3, 4, 5], [6, 7], [8, 9, 10]]) await store.add({ x, y: "sit" });
  const examples = await store.examples(job({ shape: [3], pad: -1, length: "time" }));
  const batch = (...rows: number[]) => Array.from(numbersOf(take(examples, rows).features.get("x") as Tensor));
  expect([batch(0, 1), batch(2, 0)].join(" ")).toBe("1,-1,6,7 8,9,10,1,-1,-1");
});

test("each job gets the examples that fit it, in their order", async () => {
  const store = open();
  const examples: Example[] = [
    { x: [1, 2], y: "walk" },
    { x: new Float32Array([3, 4]), y: 0n, note: ["", "new"] },
    { x: [5, 6] },
    { x: [5, 6, 7], y: "sit" },
    { x: ["5", "6"], y: "sit" },
    { x: [5, 6], y: "swim" },
    { Sway: 8, pace: 7.5, y: "Sit" },
    { sway: [8, 8], pace: 7.5, y: "sit" },
    { x: { shape: [1, 2], data: new Uint8Array([9, 10]) }, y: "sit" },
  ];
  await Promise.all(examples.map((example) => store.add(example)));
  expect((await rowsFor(store)).join(" ")).toBe("1,2,1 3,4,0 9,10,0");
  expect((await rowsFor(store, job({ columns: ["pace", "sway"] }))).join(" ")).toBe("1,2,1 3,4,0 7.5,8,0 9,10,0");
  expect((await rowsFor(store, job({}, ["swim", "fly"]))).join(" ")).toBe("3,4,0 5,6,0");
  expect((await store.examples(job({ shape: [4] }))).features.get("x")?.shape).toEqual([0, 4]);
});

test.each([
  [{}, "has no fields"],
  [[1, 2], "has no fields"],
  [{ x: [1, Number.NaN] }, '"x" holds NaN'],
  [{ x: 2n ** 70n }, "of 64 bits"],
  [{ x: [[1, 2], [3]] }, '"x" is not a plain array'],
  [{ x: [1, "2"] }, '"x" is not a plain array'],
  [{ x: [null] }, '"x" is not a plain array'],
  [{ x: new Map() }, '"x" is not a plain array'],
  [{ x: { shape: "round" } }, '"x" is not a plain array'],
  [{ x: [] }, '"x" is empty'],
  [{ x: new Uint8Array(2 ** 24 + 1) }, '"x" takes it past 16 MiB'],
])("an example that could suit no job is refused: %#", async (example, message) => {
  const store = open();
  await expect(store.add(example as Example)).rejects.toThrow(message);
  expect(await store.count()).toBe(0);
});

test("the limits hold for whoever opens it, and erase with no further call", async () => {
  expect(() => open({ maxExamples: 0 })).toThrow("maxExamples");
  vi.useFakeTimers();
  await open({ maxAge: 30, maxExamples: 2 }).count();
  const [store, layout] = [open(), job()];
  for (const number of [0, 1, 2]) {
    vi.setSystemTime(Date.now() + 10_000);
    await store.add({ x: [number, 0], y: "sit", note: `secret${number}` });
  }
  const secrets = () =>
    String(
      onDisk()
        .join()
        .match(/secret\d/g),
    );
  expect([secrets(), (await rowsFor(store, layout)).join(" ")]).toEqual(["secret1,secret2", "1,0,0 2,0,0"]);
  vi.setSystemTime(Date.now() + 25_000);
  expect([(await rowsFor(store, layout)).join(" "), secrets()]).toEqual(["2,0,0", "secret2"]);
  vi.advanceTimersByTime(6000);
  await vi.waitFor(() => expect(secrets()).toBe("null"), 20_000);
});

test("clearing erases a dead writer's draft too, and the files are private", async () => {
  const [store, layout] = [open(), job()];
  await store.add({ x: [1, 2], y: "sit", note: "secret" });
  const snapshot = await store.examples(layout);
  expect(await store.examples(layout)).toBe(snapshot);
  for (const name of ["", ...readdirSync(folder)]) expect(statSync(join(folder, name)).mode & 0o77).toBe(0);
  writeFileSync(join(folder, `${process.pid}.1.draft.part`), "secret");
  await store.clear();
  expect(onDisk().join()).not.toContain("secret");
  expect([await store.count(), await rowsFor(store, layout)]).toEqual([0, []]);
});

test("every add that resolved outlasts a kill, beside other writers", async () => {
  const contents = `
    import { ExampleStore } from "../../src/data/store.ts";
    import { exampleFolder } from "../../src/platforms/node/example-folder.ts";
    const store = new ExampleStore(exampleFolder(process.argv[2]));
    for (let number = Number(process.argv[3]); ; number++) {
      await store.add({ x: [number, 0], y: "sit", picture: new Uint8Array(100_000) });
      console.log(number);
    }`;
  const outfile = join(root, "adding.mjs");
  buildSync({
    stdin: { contents, resolveDir: import.meta.dirname },
    bundle: true,
    external: ["node:*"],
    format: "esm",
    outfile,
  });
  async function addUntilKilled(first: number): Promise<number[]> {
    const child = spawn(process.execPath, [outfile, folder, String(first)], { stdio: ["ignore", "pipe", "inherit"] });
    let printed = "";
    child.stdout.on("data", (chunk) => {
      printed += chunk;
      if (printed.length > 50) child.kill("SIGKILL");
    });
    expect(await once(child, "close")).toEqual([null, "SIGKILL"]);
    return printed.trim().split("\n").map(Number);
  }
  const confirmed = (await Promise.all([1000, 2000, 3000].map(addUntilKilled))).flat();
  const stored = (await rowsFor(open())).map(([number]) => number);
  expect(stored).toEqual(expect.arrayContaining(confirmed));
  expect(readdirSync(folder).length).toBe(new Set(stored).size + 1);
});

test("a store of the first format opens whole, and a damaged or foreign one gets one message", async () => {
  cpSync(GOLDEN, folder, { recursive: true });
  expect((await rowsFor(open(), job({ columns: ["pace", "sway"] }))).join(" ")).toBe("1,2,1 0.5,255,0 3,4,1");
  const first = join(folder, readdirSync(folder).sort()[0] as string);
  writeFileSync(first, readFileSync(first, "latin1").replace("walk", "talk"), "latin1");
  await expect(rowsFor(open())).rejects.toThrow("is damaged, or is not an example store");
  writeFileSync(join(folder, "store.json"), '{"format_version": 2}');
  await expect(open().count()).rejects.toThrow("newer release");
  rmSync(join(folder, "store.json"));
  await expect(open().clear()).rejects.toThrow("is damaged, or is not an example store");
});

async function filled(label: string): Promise<ExampleStore> {
  const store = open();
  for (const number of [0, 1, 2, 3]) await store.add({ x: [number, 1 - number], [label]: number % 2 });
  return store;
}

const labelOf = async () => Object.keys((await setUp().start().prepare()).manifest.labels).join();

test("a device waits for an empty store, and trains once another writer has filled it", async () => {
  const { start, host } = setUp();
  const device = start({ data: open() });
  expect([(await device.step()).status, host.seen("check-in")]).toEqual(["waiting", []]);
  await filled(await labelOf());
  expect((await device.run()).updates).toBe(2);
});

test("an update that is still unsent when its examples are cleared never leaves, even after a restart", async () => {
  const [{ start, host }, store] = [setUp(), await filled(await labelOf())];
  const lost: Fault = () => Promise.reject(new TypeError("fetch failed"));
  host.spoil("reports", lost);
  expect((await start({ data: store }).step()).status).toBe("offline");
  await store.clear();
  await start({ data: open() }).step();
  expect(reportIn(host.reports.get("t0"))).toEqual({ ticket: "t0", outcome: "failed", error: "answer_lost" });
});

test("nor does that of a task in hand", async () => {
  const [{ start, host }, store] = [setUp(), await filled(await labelOf())];
  await start({ data: store, onEvent: ({ type }) => type === "training" && store.clear() }).step();
  expect(host.seen("reports").map(({ body }) => reportIn(body).outcome)).toEqual(["failed"]);
});
