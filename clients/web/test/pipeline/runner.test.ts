import { expect, onTestFinished, test, vi } from "vitest";
import { DataError } from "../../src/errors.ts";
import type { Filter, Payload, TrainEvent } from "../../src/interfaces.ts";
import { FRESH_STATE } from "../../src/pipeline/state.ts";
import { type Batch, tensorOf } from "../../src/tensors.ts";
import { flat, parameters, pipelineOf, rows, run } from "../support/tasks.ts";

const trainer = (args: object = {}) => ({
  type: "Trainer.DLTrainer",
  name: "trainer",
  args: { batch_size: 4, ...args },
});
const plain = { components: [trainer()] };
const near = (values: number[]) => values.map((value) => expect.closeTo(value, 6));
const returning = (change: Partial<Payload>): Filter => ({ filter: (payload) => ({ ...payload, ...change }) });

async function watched(args: object) {
  const events: TrainEvent[] = [];
  const config = { components: [trainer(args), { type: "Spy", name: "spy" }], handlers: ["@spy"] };
  const Spy = () => ({ handleEvent: (event: TrainEvent) => events.push(event) });
  return { events, pipeline: await pipelineOf(config, { components: { Spy } }) };
}

test("one step from zero is the gradient of cross entropy, at the host's rate", async () => {
  // Both classes have probability 1/2, so class 0 moves by lr × the mean of ±x/2 over [0, 1], −[1, 1] and [2, 1].
  const weights = parameters(0, 0, 0, 0, 0, 0);
  const { report, tensors, state } = await run(await pipelineOf(plain), { weights, lr: 0.6 });
  expect(flat(tensors)).toEqual(near([0.1, 0.1, -0.1, -0.1, 0.1, -0.1]));
  expect(report).toEqual({ ticket: "t", outcome: "done", examples: 3 });
  expect(state).toEqual(FRESH_STATE);
  expect(flat(weights)).toEqual([0, 0, 0, 0, 0, 0]);
});

test("each epoch sees every example once, in a new order, and progress counts the steps", async () => {
  const { events, pipeline } = await watched({ epoch: 2 });
  const onProgress = vi.fn();
  await run(pipeline, { examples: rows(22), lr: 0, onProgress });
  const order = (epoch: number) =>
    events
      .flatMap((event) => (event.type === "loss_generated" && event.epoch === epoch ? flat(event.batch.features) : []))
      .filter((_, index) => index % 2 === 0);
  for (const epoch of [0, 1]) expect(order(epoch).sort((a, b) => a - b)).toEqual([...Array(22).keys()]);
  expect(order(0)).not.toEqual(order(1));
  expect(events.map(({ type }) => type)).toEqual(["before_train", ...Array(12).fill("loss_generated"), "after_train"]);
  expect(onProgress.mock.calls).toEqual(Array.from({ length: 12 }, (_, step) => [step + 1, 12]));
});

test("a pause from the event loop is heard mid-task", async () => {
  let now = 0;
  const clock = vi.spyOn(performance, "now").mockImplementation(() => (now += 60));
  onTestFinished(() => clock.mockRestore());
  const { events, pipeline } = await watched({ epoch: 50 });
  const pause = new AbortController();
  setTimeout(() => pause.abort());
  const result = await run(pipeline, { signal: pause.signal });
  expect(result).toEqual({ report: { ticket: "t", outcome: "aborted" }, tensors: new Map(), state: FRESH_STATE });
  expect(events.length).toBeLessThan(10);
});

test("the app's filters go first in and last out", async () => {
  const calls: string[] = [];
  const noting = (name: string): Filter => ({
    async filter(payload) {
      calls.push(name);
      return payload;
    },
  });
  const config = {
    components: [trainer(), { type: "Note", name: "in" }, { type: "Note", name: "out" }],
    in_filters: ["@in"],
    out_filters: ["@out"],
  };
  const Note = (_: object, { name }: { name: string }) => noting(name);
  await run(
    await pipelineOf(config, { components: { Note }, inFilters: [noting("first")], outFilters: [noting("last")] }),
  );
  expect(calls).toEqual(["first", "in", "out", "last"]);
});

test("an in filter may set the learning rate", async () => {
  const { tensors } = await run(await pipelineOf(plain, { inFilters: [returning({ lr: 6 })] }));
  expect(flat(tensors)).toEqual(near([1, 1, -1, -1, 1, -1]));
});

test("the example count outlives a forgetful filter, and null withholds it", async () => {
  const forgetful: Filter = { filter: ({ tensors }) => ({ tensors }) };
  expect((await run(await pipelineOf(plain, { outFilters: [forgetful] }))).report.examples).toBe(3);
  const { report } = await run(await pipelineOf(plain, { outFilters: [returning({ examples: null })] }));
  expect(report).toEqual({ ticket: "t", outcome: "done" });
});

test("the gate drops stray tensors, stray fields and statistics that are not finite", async () => {
  const tensors = new Map([...parameters(1, 2, 3, 4, 5, 6), ["examples", tensorOf("float32", [1], [7])]]);
  const leaky = { tensors, stats: { kept: 1, lost: Number.NaN }, note: "my examples" };
  const result = await run(await pipelineOf(plain, { outFilters: [returning(leaky)] }));
  expect(result.tensors).toEqual(parameters(1, 2, 3, 4, 5, 6));
  expect(result.report).toEqual({ ticket: "t", outcome: "done", examples: 3, stats: { kept: 1 } });
});

test.each<[Partial<Payload>, string]>([
  [{ tensors: new Map() }, "has no weight"],
  [{ tensors: parameters(1, 2, 3, 4, 5) }, "bias has 1 values"],
  [{ tensors: parameters(1, 2, 3, 4, 5, Infinity) }, "NaN or infinity"],
  [{ tensors: undefined }, "returned no payload"],
  [{ examples: 1.5 }, "not a whole number"],
  [{ stats: { ["x".repeat(65)]: 1 } }, "the limit is 64"],
])("a bad output fails the task: %#", async (change, error) => {
  const { report, tensors, failure } = await run(await pipelineOf(plain, { outFilters: [returning(change)] }));
  expect(report).toEqual({ ticket: "t", outcome: "failed", error: error.includes("NaN") ? "diverged" : "bad_output" });
  expect(failure?.text).toContain(error);
  expect(tensors.size).toBe(0);
});

test.each([
  [new Error("row 7 is secret"), "component_failed"],
  [new DataError("row 7 is secret"), "bad_data"],
  [new RangeError("Array buffer allocation failed"), "out_of_memory"],
])("the host hears the cause of %s, and only the app its text", async (error, cause) => {
  const filter = () => Promise.reject(error);
  const { report, failure } = await run(await pipelineOf(plain, { outFilters: [{ filter }] }));
  expect(report).toEqual({ ticket: "t", outcome: "failed", error: cause });
  expect(failure?.text).toContain(error.message);
});

test("statistics are those that `sends` names, and start afresh with each task", async () => {
  const stats = { type: "Handler.StatsKeeper", name: "stats" };
  const pipeline = await pipelineOf({ components: [trainer(), stats], handlers: ["@stats"], out_filters: ["@stats"] });
  await run(pipeline);
  const { report } = await run(pipeline, { examples: rows(6), lr: 0 });
  expect(report.stats).toEqual({ loss: expect.closeTo(Math.LN2, 6), seconds: expect.any(Number), steps: 2 });
  expect(pipeline.sends).toEqual({
    buffers: [],
    tables: [],
    counted: [],
    scores: [],
    noisedStats: [],
    exampleCount: true,
    stats: ["loss", "seconds", "steps"],
    metrics: true,
    totals: ["loss", "accuracy"],
    classCounts: false,
    failureCause: true,
  });
  expect([pipeline.privacy, pipeline.budget(FRESH_STATE)]).toEqual([null, null]);
});

test("evaluation sends metrics and no tensors, even where another executor takes `*`", async () => {
  const Own = () => ({ execute: () => Promise.reject(new Error("it trained")) });
  const config = { components: [trainer(), { type: "Own", name: "own" }], executors: { "*": "@own" } };
  const pipeline = await pipelineOf(config, { components: { Own } });
  // The biases give class 0 a probability of 3/4, and five of the nine rows have it.
  const weights = parameters(0, 0, 0, 0, Math.log(3), 0);
  const { report, tensors } = await run(pipeline, { kind: "evaluate", weights, examples: rows(9) });
  const loss = expect.closeTo(-(5 * Math.log(3 / 4) + 4 * Math.log(1 / 4)), 5);
  expect(report).toEqual({ ticket: "t", outcome: "done", examples: 9 });
  expect(flat(tensors)).toEqual([loss, 9, 5, 9]);
});

test("`pre` transforms reach the model, and `post` ones only the handlers", async () => {
  const seen: Batch[] = [];
  const components = {
    Restore: () => ({ transform: ({ label }: Batch) => ({ features: rows(3).features, label }) }),
    Spy: () => ({ handleEvent: (event: TrainEvent) => event.type === "loss_generated" && seen.push(event.batch) }),
  };
  const config = {
    components: [
      trainer({ shuffle: false, transforms: { pre: ["@halve"], post: ["@restore"] } }),
      { type: "Transform.normalize", name: "halve", args: { std: 2 } },
      { type: "Restore", name: "restore" },
      { type: "Spy", name: "spy" },
    ],
    handlers: ["@spy"],
  };
  const { tensors } = await run(await pipelineOf(config, { components }), { lr: 0.6 });
  expect(flat(tensors)).toEqual(near([0.05, 0.05, -0.05, -0.05, 0.1, -0.1]));
  expect(seen).toEqual([{ ...rows(3), predictions: tensorOf("float32", [3, 2], [0, 0, 0, 0, 0, 0]) }]);
});
