/** A population's promoted model, made of the golden vectors' graphs, whose answers are PyTorch's. */

import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import type { Fetch } from "../../src/client/transport.ts";
import type { Example } from "../../src/data/packing.ts";
import { BundleError, DataError, TemporaryError } from "../../src/errors.ts";
import type { Tensor } from "../../src/tensors.ts";
import { refusal } from "../support/host.ts";
import { setUpPopulation } from "../support/population.ts";
import { casesOf, expectTensors, FOLDER, type Named, tensorsOf } from "../support/vectors.ts";

type Case = { file: string; signer: string; weights: string; frozen: string; inputs: Named; expected: Tensor };

const [GOOD = expect.unreachable()] = casesOf<Case>("graphs", "valid");
const read = (file: string) => readFileSync(new URL(file, FOLDER));
const FILES = {
  graph: read(GOOD.file),
  weights: Buffer.from(GOOD.weights, "hex"),
  frozen: Buffer.from(GOOD.frozen, "hex"),
};

function setUp() {
  const parts = setUpPopulation();
  parts.population.signer = GOOD.signer;
  return { ...parts, latecomer: () => parts.start({ data: undefined }) };
}

const expectRight = (prediction: Tensor) =>
  expectTensors(tensorsOf({ prediction }), { prediction: GOOD.expected }, 1e-4);

test("a device with no data predicts with it, and does so again offline", async () => {
  const { population, latecomer } = setUp();
  expect(await latecomer().promotedModel()).toBeNull();
  await expect(latecomer().predict(tensorsOf(GOOD.inputs))).rejects.toThrow("no promoted model yet");
  population.promote(3, FILES);
  expectRight(await latecomer().predict(tensorsOf(GOOD.inputs)));
  const model = await latecomer().promotedModel();
  expect([model?.job, model?.version, population.fetched]).toEqual(["ended", 3, ["graph", "weights", "frozen"]]);
  expect(model?.isCurrent).toBe(true);
  expect(model?.name).not.toBe("what the host says");
  population.isAway = true;
  expect(await latecomer().promotedModel()).toEqual({ ...model, isCurrent: false });
  expectRight(await latecomer().predict(tensorsOf(GOOD.inputs)));
  await expect(latecomer().predict(new Map())).rejects.toThrow(DataError);
});

test("a model with an encoding predicts for raw records", async () => {
  const [given = expect.unreachable()] = casesOf<Case & { records: Example[] }>("graphs", "encoded");
  const { population, latecomer } = setUp();
  const [weights, frozen] = [Buffer.from(given.weights, "hex"), Buffer.from(given.frozen, "hex")];
  population.promote(1, { graph: read(given.file), weights, frozen });
  const prediction = await latecomer().predict(given.records);
  expectTensors(tensorsOf({ prediction }), { prediction: given.expected }, 1e-4);
});

test("with none kept, a host that is away or a bad model is an error", async () => {
  const { population, latecomer } = setUp();
  population.promote(1, { ...FILES, graph: read("graphs/another-signer.graph") });
  await expect(latecomer().promotedModel()).rejects.toThrow(BundleError);
  expect(population.fetched).toEqual(["graph"]);
  population.isAway = true;
  await expect(latecomer().promotedModel()).rejects.toThrow(TemporaryError);
});

test.each([{ graph: read("graphs/another-signer.graph") }, { weights: FILES.frozen }, { frozen: FILES.weights }])(
  "a bad one never replaces a good one, and is fetched once",
  async (bad) => {
    const { population, heard, latecomer } = setUp();
    const device = latecomer();
    population.promote(1, FILES);
    await device.promotedModel();
    population.promote(2, { ...FILES, ...bad });
    expect([(await device.promotedModel())?.version, (await device.promotedModel())?.version]).toEqual([1, 1]);
    expect([heard("distrusted").length, population.fetched.length]).toEqual([1, "graph" in bad ? 4 : 3]);
    population.isAway = true;
    expectRight(await latecomer().predict(tensorsOf(GOOD.inputs)));
  },
);

test("a run keeps it current unless told not to, and it can be asked for during one", async () => {
  const { population, heard, start, work } = setUp();
  population.promote(1, FILES);
  expect([(await work({ keepsModel: false })).version, (await work()).version]).toEqual([0, 1]);
  const [device, stop] = [start(), new AbortController()];
  const running = device.run(stop.signal);
  population.promote(2, FILES);
  expect((await device.promotedModel())?.version).toBe(2);
  stop.abort();
  await running;
  expect(heard("promoted").map(({ version }) => version)).toEqual([1, 2]);
});

test.each([() => refusal(503, "unavailable", 60), () => new Response("Too large", { status: 413 })])(
  "one that cannot be had stops no run, and is not asked for at every step",
  async (answer) => {
    const { population, start } = setUp();
    population.promote(1, FILES);
    let asked = 0;
    const fetch: Fetch = async (url, sent) =>
      url.includes("/blobs/") && ++asked ? answer() : population.fetch(url, sent);
    const device = start({ fetch });
    for (let step = 0; step < 3; step++) expect((await device.step()).status).toBe("waiting");
    expect(asked).toBe(1);
  },
);

test("a damaged copy is fetched again, and a model that is withdrawn is erased", async () => {
  const { population, storage, latecomer } = setUp();
  population.promote(1, FILES);
  await latecomer().promotedModel();
  storage.values.get([...storage.values.keys()].find((key) => key.startsWith("detached/")) ?? "")?.fill(0, 9, 20);
  expectRight(await latecomer().predict(tensorsOf(GOOD.inputs)));
  expect(population.fetched.slice(3)).toEqual(["graph"]);
  population.model = null;
  expect([await latecomer().promotedModel(), [...storage.values.keys()]]).toEqual([null, ["memory"]]);
});
