/** A page's or a worker's state and examples, on IndexedDB and Web Locks, and a backup of its ledger in a cookie. */

import { deleteDB, type IDBPDatabase, openDB } from "idb";
import type { Backup } from "../client/backup.ts";
import type { Storage } from "../client/state.ts";
import { exchange, HostUnavailable, type Outbound } from "../client/transport.ts";
import type { ExampleStorage } from "../data/store.ts";
import { Busy, EdgeError, reasonOf } from "../errors.ts";

const STORE = "values";

/** Among examples, the key of a number that every change replaces. It sorts before their keys, which are text. */
const REVISION = 0;

/** How long to wait for the lock. After a reload, the old page's worker holds it until the browser ends that worker. */
const LOCK_TIMEOUT_MS = 4000;

/** Keep state in IndexedDB. All tabs of an origin that give the same `name` are one device, with one budget. */
export function indexedDbStorage(name: string): Storage {
  return {
    get: (key) => withDatabase(name, (database) => database.get(STORE, key)),

    write: (changes) => withDatabase(name, (database) => commit(database, changes)),

    async freeBytes() {
      const { quota, usage = 0 } = (await navigator.storage?.estimate?.().catch(() => undefined)) ?? {};
      return quota && Math.max(0, quota - usage);
    },

    async exclusively(work) {
      if (!navigator.locks) {
        throw new EdgeError("This browser cannot train here. Open the link over HTTPS, in an up-to-date browser.");
      }
      const signal = AbortSignal.timeout(LOCK_TIMEOUT_MS);
      let isGranted = false;
      try {
        return await navigator.locks.request(`edge-sdk:${name}`, { signal }, () => {
          isGranted = true;
          return work();
        });
      } catch (error) {
        if (isGranted) throw error;
        throw signal.aborted ? new Busy("Another tab is already training. Pause or close it first.") : unusable(error);
      }
    },
  };
}

/** Keep an `ExampleStore`'s examples in IndexedDB. All tabs of an origin that give the same `name` share them. */
export function indexedDbExamples(name: string): ExampleStorage {
  const using = <T>(work: (database: IDBPDatabase) => Promise<T>) => withDatabase(`${name}.examples`, work);
  const change = (changes: [string, Uint8Array | null][]) =>
    using((database) => commit(database, [...changes, [REVISION, crypto.getRandomValues(new Uint8Array(8))]]));
  return {
    name: `The browser's store ${JSON.stringify(name)}`,
    keys: () => using((database) => database.getAllKeys(STORE, IDBKeyRange.lowerBound("")) as Promise<string[]>),
    revision: () => using(async (database) => String(await database.get(STORE, REVISION))),
    get: (keys) =>
      using((database) => {
        const { store } = database.transaction(STORE);
        return Promise.all(keys.map((key) => store.get(key)));
      }),
    put: (key, value) => change([[key, value]]),
    erase: async (keys) => (keys.length ? change(keys.map((key) => [key, null])) : undefined),
  };
}

/** Delete all that `indexedDbStorage(name)` holds. */
export function eraseIndexedDb(name: string): Promise<void> {
  return deleteDB(name).catch((error) => {
    throw unusable(error);
  });
}

/**
 * Keep a backup in a cookie, which the page's own server at `url` sets on a PUT and reads out on a GET.
 *
 * Safari erases what scripts have stored once a site has been unused for seven days, but not the cookies that its
 * server set. And every port of one host name has the same cookies, where each has its own IndexedDB.
 */
export function cookieBackup(url: string): Backup {
  const ask = (request: Omit<Outbound, "headers">) =>
    exchange(fetch, url, { ...request, headers: {} }, async ({ status, headers, chunks }) => {
      if (status === 204) return undefined;
      if (status !== 200 || !headers.get("Content-Type")?.startsWith("text/plain")) {
        throw new HostUnavailable(`the ledger's cookie was answered with HTTP status ${status}`);
      }
      let text = "";
      for await (const chunk of chunks) text += new TextDecoder().decode(chunk);
      return text;
    });
  return {
    read: (signal) => ask({ method: "GET", signal }),
    async write(text, signal) {
      await ask({ method: "PUT", body: new TextEncoder().encode(text), signal });
    },
  };
}

/** Set each key, or delete it for `null`, in one durable transaction. */
async function commit(database: IDBPDatabase, changes: Iterable<[IDBValidKey, Uint8Array | null]>): Promise<void> {
  const transaction = database.transaction(STORE, "readwrite", { durability: "strict" });
  const { store, done } = transaction;
  // A view would be stored with the whole of its buffer, so each value is copied.
  const requests = Array.from(changes, async ([key, value]) =>
    value ? store.put(value.slice(), key) : store.delete(key),
  );
  await Promise.all([...requests, done]).catch((error) => {
    if (!transaction.error) transaction.abort(); // Otherwise the other requests would commit alone.
    throw error;
  });
}

/** Do `work` on a new connection, since Safari drops the connections of a page that it has suspended. */
async function withDatabase<T>(name: string, work: (database: IDBPDatabase) => Promise<T>): Promise<T> {
  try {
    const database = await openDB(name, 1, { upgrade: (created) => created.createObjectStore(STORE) });
    return await work(database).finally(() => database.close());
  } catch (error) {
    throw unusable(error);
  }
}

function unusable(cause: unknown): EdgeError {
  const fix = "Make room on this device, and let this site store data.";
  return new EdgeError(`The browser would not keep this device's records (${reasonOf(cause)}). ${fix}`, { cause });
}
