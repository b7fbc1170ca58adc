/** A device that lacks the memory or the disk for a job, and the threads of one that trains. */

import { afterEach, expect, test, vi } from "vitest";
import { usableMemory } from "../../src/client/room.ts";
import type { Engine } from "../../src/engines/interface.ts";
import { engine, golden, resigned } from "../support/bundles.ts";
import { FakeHost, setUp } from "../support/host.ts";

afterEach(() => void vi.unstubAllGlobals());

test("a job that needs more memory than there is gets a typed refusal, and the host hears why", async () => {
  const { start, host } = setUp(new FakeHost(resigned({}, { memory: 1e15 }, golden)));
  await expect(start().step()).rejects.toMatchObject({ name: "ResourceError", resource: "memory" });
  expect([host.seen("stand-by").map(({ id }) => id), host.seen("check-in")]).toEqual([["too_little_memory"], []]);
  expect((await start({ maxMemory: 2e15 }).step()).status).toBe("reported");
});

test("so does one that the storage has no room for, unless the app knows better", async () => {
  const { start, storage } = setUp();
  Object.assign(storage, { freeBytes: async () => 10 });
  await expect(start().step()).rejects.toMatchObject({ name: "ResourceError", resource: "disk" });
  expect((await start({ maxDisk: 1e9 }).step()).status).toBe("reported");
});

test.each([
  [0.5, 0.75 * 2 ** 30],
  [8, undefined],
  [undefined, undefined],
])("a browser that reports %s GiB has at most %s bytes", (deviceMemory, most) => {
  vi.stubGlobal("navigator", { deviceMemory });
  vi.stubGlobal("process", undefined);
  const found = usableMemory();
  vi.unstubAllGlobals();
  expect(found).toBe(most);
});

test.each([
  [undefined, 3],
  [2, 2],
])("an app that asks for %s threads trains on %d, in a job that asks for 3", async (threads, used) => {
  const { start } = setUp(new FakeHost(resigned({}, { device: { threads: 3 } }, golden)));
  const load = vi.fn<Engine["load"]>((program) => engine.load(program));
  await start({ engine: { ...engine, load }, threads }).step();
  expect(new Set(load.mock.calls.map(([, options]) => options?.threads))).toEqual(new Set([used]));
});
