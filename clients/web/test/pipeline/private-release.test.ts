import { afterEach, beforeEach, expect, test, vi } from "vitest";
import type { Engine } from "../../src/engines/interface.ts";
import type { Executor, Filter, Payload } from "../../src/interfaces.ts";
import type { Pipeline } from "../../src/pipeline/runner.ts";
import { FRESH_STATE } from "../../src/pipeline/state.ts";
import { DPFilter } from "../../src/privacy/local.ts";
import { tensorOf } from "../../src/tensors.ts";
import { flat, parameters, pipelineOf, run, seedEntropy } from "../support/tasks.ts";

/** Noise far below one step of the grid, so that what was released can be read exactly. */
const FAINT = { noise_multiplier: 1e-9 };
const UPDATE = [0.5, 0, 0, 0, 0, -0.25];
const ZEROS = [0, 0, 0, 0, 0, 0];

const fail = () => Promise.reject(new Error("row 7 is Bob's"));
const idle: Engine = { name: "onnx", runtime: "none", load: async () => ({ run: fail, release: async () => {} }) };

interface Job {
  dp?: object;
  execute?: Executor["execute"];
  filter?: Filter["filter"];
  order?: string[];
  outFilters?: Filter[];
}

/** By default the executor hands back the weights, so a test chooses the update through them. */
function job({ dp = FAINT, execute = (given) => ({ ...given, examples: 3 }), filter = fail, ...rest }: Job = {}) {
  const order = rest.order ?? ["@dp"];
  const components = [
    { type: "Own", name: "trainer" },
    { type: "Own", name: "own" },
    ...(order.includes("@dp") ? [{ type: "Filter.DP", name: "dp", args: dp }] : []),
    { type: "Handler.StatsKeeper", name: "stats" },
  ];
  const config = { components, handlers: ["@stats"], out_filters: order };
  return pipelineOf(config, { components: { Own: () => ({ execute, filter }) }, outFilters: rest.outFilters }, idle);
}

const released = async (pipeline: Pipeline, update = UPDATE) =>
  flat((await run(pipeline, { weights: parameters(...update) })).tensors);

beforeEach(() => void vi.spyOn(console, "warn").mockImplementation(() => {}));
afterEach(() => void vi.restoreAllMocks());

test("with no arguments, ten releases spend epsilon 8, and then the device declines", async () => {
  const pipeline = await job({ dp: {} });
  let state = FRESH_STATE;
  for (let left = 9; left >= 0; left--) {
    const result = await run(pipeline, { state });
    expect(result.report).toEqual({ ticket: "t", outcome: "done" });
    state = JSON.parse(JSON.stringify(result.state));
    expect(pipeline.budget(state)?.releasesLeft).toBe(left);
  }
  expect(pipeline.budget(state)?.epsilon).toBeCloseTo(8, 6);
  expect(pipeline.budget(state)?.epsilon).toBeLessThanOrEqual(8);
  expect(await run(pipeline, { state })).toEqual({
    report: { ticket: "t", outcome: "declined" },
    tensors: new Map(),
    state,
  });
});

test("metrics are declined, and so is training on a ledger that makes no sense", async () => {
  const pipeline = await job();
  expect((await run(pipeline, { kind: "evaluate" })).report.outcome).toBe("declined");
  const state = { ...FRESH_STATE, ledger: { releases: 1, mu_squared: Number.NaN } };
  expect((await run(pipeline, { state })).report.outcome).toBe("declined");
});

test.each<[string, Job]>([
  ["the executor throws", { execute: fail }],
  ["it gives NaN", { execute: () => ({ tensors: parameters(Number.NaN, 1, 1, 1, 1, 1) }) }],
  ["it leaves a tensor out", { execute: () => ({ tensors: new Map() }) }],
  ["a filter before the noise throws", { order: ["@own", "@dp"] }],
  ["the app's filter throws", { outFilters: [{ filter: fail }] }],
])("if %s, noised zeros leave in an ordinary, charged reply", async (_, fault) => {
  const pipeline = await job(fault);
  const { report, tensors, state, failure } = await run(pipeline, { weights: parameters(...UPDATE) });
  expect([report, flat(tensors), state.ledger.releases]).toEqual([{ ticket: "t", outcome: "done" }, ZEROS, 1]);
  expect(failure).toBeDefined();
  expect(await released(await job({ ...fault, dp: {} }))).not.toEqual(ZEROS);
});

test("no statistic leaves without noise, whatever the config lists", async () => {
  const chatty = ({ tensors }: Payload) => ({ tensors, examples: 3, stats: { first_row: 7 } });
  for (const execute of [chatty, fail]) {
    const pipeline = await job({ execute, order: ["@dp", "@stats"] });
    expect((await run(pipeline)).report).toEqual({ ticket: "t", outcome: "done" });
    expect(pipeline.sends).toEqual({
      buffers: [],
      tables: [],
      counted: [],
      scores: [],
      exampleCount: false,
      stats: [],
      noisedStats: [],
      metrics: false,
      totals: [],
      classCounts: false,
      failureCause: false,
    });
  }
});

test("a config's filter cannot change a sealed update, by writing to it or by failing; the app's can", async () => {
  const filter = (payload: Payload) => {
    for (const tensor of payload.tensors.values()) if (tensor.dtype === "float32") tensor.data.fill(9);
    return payload;
  };
  expect(await released(await job({ order: ["@dp", "@own"], filter }))).toEqual(UPDATE);
  expect(await released(await job({ order: ["@dp", "@own"] }))).toEqual(UPDATE);
  expect(await released(await job({ outFilters: [{ filter }] }))).toEqual([9, 9, 9, 9, 9, 9]);
});

test("a stray tensor neither leaves nor takes a share of the clip norm", async () => {
  const execute = ({ tensors }: Payload) => ({ tensors: new Map([...tensors, ["x", tensorOf("float32", [1], [99])]]) });
  expect(await released(await job({ execute }))).toEqual(UPDATE);
});

test("the app's own Filter.DP holds, whether the config has none or a weaker one", async () => {
  for (const order of [[], ["@dp"]]) {
    const pipeline = await job({ order, outFilters: [new DPFilter({ epsilon: 1, releases: 1 })] });
    const { state, tensors } = await run(pipeline);
    expect(flat(tensors)).not.toEqual(ZEROS);
    expect(pipeline.budget(state)).toMatchObject({ epsilon: expect.closeTo(1, 6), releasesLeft: 0 });
    expect((await run(pipeline, { state })).report.outcome).toBe("declined");
  }
});

test("an aborted task releases nothing and costs nothing", async () => {
  const pause = new AbortController();
  const execute = (payload: Payload) => {
    pause.abort();
    return payload;
  };
  const result = await run(await job({ execute }), { signal: pause.signal });
  expect(result).toEqual({ report: { ticket: "t", outcome: "aborted" }, tensors: new Map(), state: FRESH_STATE });
});

test("without a secure generator there is no answer at all", async () => {
  const pipelines = [await job(), await job({ order: [], outFilters: [new DPFilter()] })];
  vi.spyOn(crypto, "getRandomValues").mockImplementation(() => {
    throw new Error("no entropy");
  });
  for (const pipeline of pipelines) await expect(run(pipeline)).rejects.toThrow("no entropy");
});

test("Filter.DP is refused among the in filters, and twice over", async () => {
  await expect(job({ order: ["@dp", "@dp"] })).rejects.toThrow(/more than once/);
  const config = { components: [{ type: "Trainer.DLTrainer", name: "trainer" }] };
  await expect(pipelineOf(config, { inFilters: [new DPFilter()] }, idle)).rejects.toThrow(/use `out_filters`/);
});

test("opposite canaries, spread over both tensors, are as far apart as the ledger is charged for", async () => {
  seedEntropy();
  const pipeline = await job({ dp: { noise_multiplier: 1 } });
  const trials = 800;
  const scores = async (sign: number) => {
    const projections: number[] = [];
    while (projections.length < trials) {
      const [first = 0, , , , , last = 0] = await released(pipeline, [sign * 1e6, 0, 0, 0, 0, sign * 1e6]);
      projections.push((first + last) / Math.SQRT2);
    }
    const mean = projections.reduce((sum, score) => sum + score) / trials;
    return { mean, variance: projections.reduce((sum, score) => sum + (score - mean) ** 2, 0) / trials };
  };
  const [up, down] = [await scores(1), await scores(-1)];
  const mu = (up.mean - down.mean) / Math.sqrt((up.variance + down.variance) / 2);
  // The standard error is 0.06. Clipping each tensor apart would give 2.83, and half the noise 4.
  expect(Math.abs(mu - 2)).toBeLessThan(0.25);
  expect((await run(pipeline)).state.ledger.mu_squared).toBe(4);
});
