/** Storage in a folder. Each value is on disk before the index names it, so replacing the index commits them all. */

import { randomUUID } from "node:crypto";
import { mkdir, readdir, readFile, realpath, rename, rm, stat, statfs, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import * as z from "zod/mini";
import type { Storage } from "../../client/state.ts";
import { Busy, EdgeError, ledgerLost } from "../../errors.ts";
import { parseJson } from "../../files.ts";
import { explaining, isRunning, OWN_PROCESS, syncFolder, unlessMissing, writeDurably } from "./disk.ts";

const FORMAT_VERSION = 1;
const INDEX = "index.json";
const VALUE = /^[0-9a-f-]{36}\.value$/;
const PYTHON_STATE = "state.json";

const Versioned = z.object({ format_version: z.int() });
/** Where the folder was last used, by which a copy of it is told from one that was moved. */
const Location = z.object({ id: z.string(), path: z.string(), inode: z.string() });
type Location = z.infer<typeof Location>;

const Stored = z.object({ files: z.record(z.string(), z.string().check(z.regex(VALUE))), place: z.optional(Location) });

interface Index {
  /** The name of each key's file. */
  readonly files: Map<string, string>;
  readonly place: Location | undefined;
}

/** Keep state in a folder, which is made if need be. Only processes of one machine or container may share it. */
export function folderStorage(folder: string): Storage {
  const attempt = <T>(work: () => Promise<T>) => explaining("state", folder, work);
  return {
    get: (key) => attempt(() => get(folder, key)),
    write: (changes) => attempt(() => write(folder, changes)),
    freeBytes: () => attempt(() => statfs(folder)).then(({ bavail, bsize }) => bavail * bsize),
    async exclusively(work) {
      const release = await attempt(async () => {
        if (await mkdir(folder, { recursive: true, mode: 0o700 })) await syncFolder(dirname(folder));
        return lockFolder(folder);
      });
      try {
        await attempt(() => recordLocation(folder));
        return await work();
      } finally {
        await release();
      }
    },
  };
}

async function get(folder: string, key: string): Promise<Uint8Array | undefined> {
  let missing: string | undefined;
  for (;;) {
    const name = (await readIndex(folder))?.files.get(key);
    if (!name) return undefined;
    if (name === missing) return new Uint8Array(); // A lost file must not pass for a key never set.
    const bytes = await unlessMissing(readFile(join(folder, name)));
    if (bytes) return new Uint8Array(bytes.buffer, bytes.byteOffset, bytes.length);
    missing = name; // Readers take no lock, so a writer may just have replaced it.
  }
}

async function write(folder: string, changes: ReadonlyMap<string, Uint8Array | null>): Promise<void> {
  // The index comes first, so that values without one always mean that it was lost.
  const index =
    (await readIndex(folder)) ?? (await writeIndex(folder, { files: new Map(), place: await locationOf(folder) }));
  const { files } = index;
  for (const [key, value] of changes) {
    if (value) files.set(key, await writeDurably(folder, `${randomUUID()}.value`, value));
    else files.delete(key);
  }
  await writeIndex(folder, index);
  const wanted = new Set(files.values());
  for (const name of await readdir(folder)) {
    // Windows cannot delete a file that is being read, so the next write tries again.
    if (VALUE.test(name) && !wanted.has(name)) await rm(join(folder, name)).catch(() => {});
  }
}

async function locationOf(folder: string, id: string = randomUUID()): Promise<Location> {
  return { id, path: await realpath(folder), inode: String((await stat(folder, { bigint: true })).ino) };
}

/** Note that the state is now in `folder`, or throw if that is a copy of one which is still there. */
async function recordLocation(folder: string): Promise<void> {
  const index = await readIndex(folder);
  if (!index) return;
  const [last, here] = [index.place, await locationOf(folder, index.place?.id)];
  if (last?.path === here.path && last.inode === here.inode) return;
  if (last && last.inode !== here.inode) {
    const original = await readIndex(last.path).catch(() => undefined);
    if (original?.place?.id === last.id && (await locationOf(last.path)).inode !== here.inode) {
      throw new EdgeError(
        `${folder} is a copy of ${last.path}, so the two would run as one device and spend one privacy budget twice. ` +
          `Give another device a new, empty folder or, to move this one, delete ${last.path}.`,
      );
    }
    console.warn(
      `${folder} was copied or moved from ${last.path}. If another copy is still in use, on any machine, the two ` +
        "spend one privacy budget twice. Give each device a new, empty folder.",
    );
  }
  await writeIndex(folder, { ...index, place: here });
}

/** Read the index, or return undefined if the folder is new. */
async function readIndex(folder: string): Promise<Index | undefined> {
  const path = join(folder, INDEX);
  const names = (await unlessMissing(readdir(folder))) ?? [];
  if (!names.includes(INDEX)) {
    if (names.some((name) => VALUE.test(name))) throw ledgerLost(`${path} is missing`);
    if (!names.includes(PYTHON_STATE)) return undefined;
    throw new EdgeError(`${folder} holds a Python device's state, whose privacy budget this one cannot carry on.`);
  }
  const document = parseJson(await readFile(path));
  const version = Versioned.safeParse(document).data?.format_version ?? 0;
  if (version > FORMAT_VERSION) throw new EdgeError(`${path} was written by a newer release. Upgrade this one.`);
  const index = Stored.safeParse(document).data;
  if (!index || version !== FORMAT_VERSION) throw ledgerLost(`${path} is damaged`);
  return { files: new Map(Object.entries(index.files)), place: index.place };
}

async function writeIndex(folder: string, index: Index): Promise<Index> {
  const document = { format_version: FORMAT_VERSION, files: Object.fromEntries(index.files), place: index.place };
  const text = JSON.stringify(document, null, 1);
  const draft = await writeDurably(folder, `${INDEX}.part`, text);
  await syncFolder(folder);
  await rename(join(folder, draft), join(folder, INDEX));
  await syncFolder(folder);
  return index;
}

const CLAIM = /^(\d+)\.(\d+)\.[\w-]+\.lock$/;

/**
 * Lock a folder, for want of `flock` in Node, and return the function that unlocks it. Each contender leaves a claim
 * and only then looks for others, so two never both win. The claim of a dead process counts for nothing.
 */
async function lockFolder(folder: string): Promise<() => Promise<void>> {
  const own = `${OWN_PROCESS}.${randomUUID()}.lock`;
  const remove = (name: string) => rm(join(folder, name), { force: true });
  await writeFile(join(folder, own), "");
  for (const name of await readdir(folder)) {
    const [, pid, started] = CLAIM.exec(name) ?? [];
    if (!pid || name === own) continue;
    if (isRunning(Number(pid), Number(started))) {
      await remove(own);
      const fix = `Give each device a folder of its own; or, if process ${pid} is not one, delete ${name} there.`;
      throw new Busy(`Another device is using ${folder}. ${fix}`);
    }
    await remove(name);
  }
  return () => remove(own);
}
