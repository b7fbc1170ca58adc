/**
 * `ExampleStore`, where an app puts its examples as they arrive.
 *
 * Each example is one entry, which is never changed, and whose key holds its place in the order and its time. So no
 * writer takes a lock, and the limits need only the keys.
 */

import { bytesToHex, randomBytes } from "@noble/hashes/utils.js";
import * as z from "zod/mini";
import { DataError, EdgeError } from "../errors.ts";
import { jsonBytes, parseJson } from "../files.ts";
import type { Batch } from "../tensors.ts";
import { type Example, pack, unpack } from "./packing.ts";
import type { DataLayout } from "./records.ts";
import { fitStored, stacked } from "./stored.ts";

const FORMAT_VERSION = 1;
const [HEADER, GENERATION] = ["store.json", "generation"];
/** An example's key: its number, when it was added in milliseconds since 1970, and a part that no other has. */
const KEY = /^(\d{12})-(\d+)-[0-9a-f]+\.example$/;
const READ_AT_ONCE = 64;
/** The shortest and the longest wait between two looks for expired examples. */
const SWEEP_MS = { shortest: 500, longest: 60_000 };

const Header = z.object({
  format_version: z.int(),
  max_age: z.optional(z.number().check(z.positive())),
  max_examples: z.optional(z.int().check(z.positive())),
});
type Header = z.infer<typeof Header>;

/** Where a store keeps its entries. Any number of tabs or processes may use it at once. */
export interface ExampleStorage {
  /** What messages call it. */
  readonly name: string;
  /** List the entries, and erase anything that a crashed `put` has left. */
  keys(): Promise<string[]>;
  /** Return a value that differs after any change. This should cost far less than `keys`. */
  revision(): Promise<unknown>;
  get(keys: readonly string[]): Promise<(Uint8Array | undefined)[]>;
  /** Set an entry. It survives a crash whole or not at all, and whole once this resolves. */
  put(key: string, value: Uint8Array): Promise<void>;
  /** Erase these entries. One that is already gone is no fault. */
  erase(keys: readonly string[]): Promise<void>;
}

/** Both limits are stored, and hold until others replace them. */
export interface ExampleLimits {
  /** The age, in seconds, at which an example is erased. */
  readonly maxAge?: number;
  /** How many examples are kept. The oldest go first. */
  readonly maxExamples?: number;
}

interface Listing {
  readonly revision: unknown;
  readonly header: Header;
  /** The examples' keys, oldest first. */
  readonly keys: readonly string[];
  /** When the next of them expires. */
  readonly expires: number;
}

interface Fitted {
  readonly layout: DataLayout;
  readonly keys: readonly string[];
  /** Each example by its key, or undefined for one that is not the job's. */
  readonly examples: ReadonlyMap<string, Batch | undefined>;
  readonly all: Batch;
}

/** An app's examples, which serve as a `Device`'s `data`. Any tab or process may use them, even during training. */
export class ExampleStore {
  readonly #storage: ExampleStorage;
  readonly #limits: Header;
  #areLimitsStored = false;
  #listing: Listing | undefined;
  #fitted: Fitted | undefined;
  #sweep: ReturnType<typeof setTimeout> | undefined;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(storage: ExampleStorage, { maxAge, maxExamples }: ExampleLimits = {}) {
    const limits = Header.safeParse({ format_version: FORMAT_VERSION, max_age: maxAge, max_examples: maxExamples });
    if (!limits.data) {
      throw new EdgeError("maxAge must be a number of seconds above 0, and maxExamples a whole number above 0.");
    }
    this.#storage = storage;
    this.#limits = limits.data;
    this.count().catch(() => {}); // This erases what has expired. The app's first call reports any fault.
  }

  /** Store one example. It is on the disk when this resolves. */
  async add(example: Example): Promise<void> {
    const bytes = pack(example);
    return this.#queued(async () => {
      const { keys, header } = await this.#list();
      const number = String(Number(keys.at(-1)?.split("-")[0] ?? 0) + 1).padStart(12, "0");
      await this.#storage.put(`${number}-${Date.now()}-${randomName()}.example`, bytes);
      if (keys.length >= (header.max_examples ?? Infinity) || !keys.length) await this.#list();
    });
  }

  /** Count the examples that have not expired. */
  count(): Promise<number> {
    return this.#queued(async () => (await this.#list()).keys.length);
  }

  /** Erase every example. A device then drops all that it has learnt from them and not yet sent. */
  clear(): Promise<void> {
    return this.#queued(async () => {
      const { keys } = await this.#list();
      const renew = () => this.#storage.put(GENERATION, jsonBytes(randomName()));
      // The first name outlasts a crash in between. The second stops a task that read the examples in between.
      await renew();
      await this.#storage.erase(keys);
      await renew();
      this.#fitted = undefined;
    });
  }

  /** Return a name that stays the same until the store is cleared. */
  generation(): Promise<string> {
    return this.#queued(async () => {
      await this.#list();
      const [bytes] = await this.#storage.get([GENERATION]);
      return String(bytes && parseJson(bytes));
    });
  }

  /** Return the job's examples as they now stand, oldest first. There may be none. Each is read only once. */
  examples(layout: DataLayout): Promise<Batch> {
    return this.#queued(async () => {
      const { keys } = await this.#list();
      const before = this.#fitted?.layout === layout ? this.#fitted : undefined;
      if (before?.keys === keys) return before.all;
      const examples = new Map(keys.map((key) => [key, before?.examples.get(key)]));
      let hasWarned = [...(before?.examples.values() ?? [])].includes(undefined);
      for await (const [key, fields] of this.#read(keys.filter((key) => !before?.examples.has(key)))) {
        try {
          const times = layout.holdout_by === "time" && { times: [added(key) / 1000] };
          examples.set(key, { ...times, ...fitStored(fields, layout) });
        } catch (error) {
          if (!(error instanceof DataError)) throw error;
          if (!hasWarned) console.warn(`Leaving out examples that do not fit the job: ${error.message}`);
          hasWarned = true;
        }
      }
      const fitting = [...examples.values()].filter((example) => example !== undefined);
      this.#fitted = { layout, keys, examples, all: stacked(fitting, layout) };
      return this.#fitted.all;
    });
  }

  /** Yield these examples, but for any that another tab has just erased. */
  async *#read(keys: readonly string[]) {
    for (let start = 0; start < keys.length; start += READ_AT_ONCE) {
      const some = keys.slice(start, start + READ_AT_ONCE);
      for (const [index, bytes] of (await this.#storage.get(some)).entries()) {
        if (bytes) yield [some[index] as string, unpack(bytes) ?? this.#damaged()] as const;
      }
    }
  }

  /** List the examples, once those that are past a limit have been erased. */
  async #list(): Promise<Listing> {
    const revision = await this.#storage.revision();
    if (!this.#listing || this.#listing.revision !== revision || this.#listing.expires <= Date.now()) {
      const entries = await this.#storage.keys();
      const stored = await this.#storedHeader(entries);
      const header = await this.#withOwnLimits(stored);
      const all = entries.filter((key) => KEY.test(key)).sort();
      // A longer limit brings back nothing that had expired under the old one.
      const life = 1000 * Math.min(header.max_age ?? Infinity, stored?.max_age ?? Infinity);
      const now = Date.now();
      const keys = all.filter((key) => added(key) + life > now).slice(-(header.max_examples ?? Infinity));
      const kept = new Set(keys);
      await this.#storage.erase(all.filter((key) => !kept.has(key)));
      const expires = keys.reduce((first, key) => Math.min(first, added(key)), now) + life;
      const before = this.#listing?.keys;
      const isSame = before?.length === keys.length && before.every((key) => kept.has(key));
      this.#listing = { revision, header, keys: isSame ? before : keys, expires };
    }
    this.#sweepAt(this.#listing.expires);
    return this.#listing;
  }

  /** Return the stored header, or undefined if the storage is empty. */
  async #storedHeader(entries: readonly string[]): Promise<Header | undefined> {
    const [bytes] = await this.#storage.get([HEADER]);
    if (!bytes) return entries.length ? this.#damaged() : undefined;
    const document = parseJson(bytes);
    if (Object(document).format_version > FORMAT_VERSION) {
      throw new DataError(`${this.#storage.name} was written by a newer release. Update the app.`);
    }
    const header = Header.safeParse(document).data;
    return header?.format_version === FORMAT_VERSION ? header : this.#damaged();
  }

  /** Store the app's limits, which replace the stored ones at first, and later only fill in for any that are gone. */
  async #withOwnLimits(stored: Header | undefined): Promise<Header> {
    const [first, second] = this.#areLimitsStored ? [stored, this.#limits] : [this.#limits, stored];
    const [max_age, max_examples] = [first?.max_age ?? second?.max_age, first?.max_examples ?? second?.max_examples];
    const header = { format_version: FORMAT_VERSION, max_age, max_examples };
    if (!stored || max_age !== stored.max_age || max_examples !== stored.max_examples) {
      await this.#storage.put(HEADER, jsonBytes(header));
    }
    this.#areLimitsStored = true;
    return header;
  }

  /** Erase examples as they expire for as long as the app runs, even if it never calls the store again. */
  #sweepAt(time: number): void {
    clearTimeout(this.#sweep);
    if (time === Infinity) return;
    const wait = Math.min(Math.max(time - Date.now(), SWEEP_MS.shortest), SWEEP_MS.longest);
    this.#sweep = setTimeout(() => this.count().catch(() => {}), wait);
    this.#sweep.unref?.(); // In Node, it should not keep the process alive.
  }

  #damaged(): never {
    throw new DataError(`${this.#storage.name} is damaged, or is not an example store. Name another, or delete it.`);
  }

  #queued<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }
}

const added = (key: string): number => Number(key.split("-")[1]);

const randomName = (): string => bytesToHex(randomBytes(8));
