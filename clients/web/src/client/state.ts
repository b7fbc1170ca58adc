/**
 * What a device must not forget: the privacy that it has spent, who it is to each job, and what it has answered.
 *
 * One JSON document, with a checksum, holds all of that for every job. Beside it each job has up to four files, which
 * the document names by their hashes, and all jobs share the detached files of their bundles. A population has a
 * membership as a job does, and its jobs use the credential and the session of that. A save writes the document and any
 * files together, or not at all. The schemas here are the stored keys, so a change to one needs a step in
 * `migrations.ts`.
 */

import { randomBytes } from "@noble/hashes/utils.js";
import * as z from "zod/mini";
import { KeyHistory, type Signers, signersOf } from "../bundle/signers.ts";
import { EdgeError, ledgerLost } from "../errors.ts";
import { jsonBytes, parseJson, sha256 } from "../files.ts";
import { type DeviceState, FRESH_STATE } from "../pipeline/state.ts";
import type { Policy } from "../privacy/policy.ts";
import { answered, type JoinLink } from "../protocol/link.ts";
import { BlobRef, EnrolmentResponse } from "../protocol/messages.ts";
import { Promotion } from "../protocol/population.ts";
import { decode, encode } from "../safetensors.ts";
import type { Tensors } from "../tensors.ts";
import { migrate, STATE_FORMAT } from "./migrations.ts";

/**
 * Where a device keeps its state. It holds the privacy spent on the app's data, so keep it for as long as that data,
 * from job to job.
 */
export interface Storage {
  get(key: string): Promise<Uint8Array | undefined>;
  /** Set each key, or delete it for `null`. All of the changes or none survive a crash, and all once this resolves. */
  write(changes: ReadonlyMap<string, Uint8Array | null>): Promise<void>;
  /** Run `work` while no other tab or process can, or throw `Busy`. The lock must end with the process. */
  exclusively<T>(work: () => Promise<T>): Promise<T>;
  /** Return how many more bytes it could hold, if the platform says. */
  freeBytes?(): Promise<number | undefined>;
}

/** Every release looks under this key, and so finds a newer format and stops, where it might start a new ledger. */
const KEY = "memory";

/** A job has at most one file of each kind, under the key `JOB/KIND`. `kept` holds its local tensors. */
const FILES = ["bundle", "weights", "outbox", "kept"] as const;
type FileKind = (typeof FILES)[number];

const NO_FILES = Object.fromEntries(FILES.map((kind) => [kind, null]));

/** How many of a population's ended private jobs keep their counts, in case their operator revives them. */
const ENDED_JOBS_COUNTED = 100;
/** How many of its ended jobs keep their local tensors, for the same reason. */
const ENDED_JOBS_PERSONAL = 3;

const detachedKey = (hash: string) => `detached/${hash}`;

/** The answer to the latest ticket. It is kept until the next, in case the host gives the same task again. */
const Outgoing = z.object({
  ticket: z.string(),
  version: z.int(),
  /** The hash of the answer's body, which is the job's `outbox` file. */
  sha256: z.string(),
  /** An answer is `settled` once it is acknowledged or too late, and `rejected` if the host will never take it. */
  status: z.enum(["pending", "settled", "rejected"]),
  /** The owner's privacy policy that the answer passed, if there was one. */
  policy: z.optional(z.string()),
  /** How many of its population's floors the answer passed. */
  floors: z.optional(z.int()),
});
export type Outgoing = z.infer<typeof Outgoing>;

/** What a device knows of a population that it follows. */
const Population = z.object({
  /** The id that the host gave this device. It is absent until the device has enrolled. */
  device: z.optional(z.string()),
  keys: KeyHistory,
  /** Each floor that a link to the population has had, as JSON. All of them hold. */
  floors: z.array(z.string()),
  /** The promoted model, whose files are the membership's detached ones. */
  promoted: z.optional(Promotion),
});
export type Population = z.infer<typeof Population>;

/** A device's part in one job, or in one population. */
const Membership = z.object({
  credential: z.string(),
  /** How many of this device's updates the host has accepted. */
  updates: z.int(),
  welcome: z.optional(EnrolmentResponse),
  session: z.optional(z.object({ starts: z.int(), nonce: z.int(), answers: z.int() })),
  /** The hashes of the detached files that the job needs. None of them is evicted while it is listed here. */
  detached: z.optional(z.array(z.string())),
  /** The bundle and the runtime that last passed the self-test together. */
  self_tested: z.optional(z.string()),
  /** The version of the model that the device keeps for its app. */
  cached_model: z.optional(z.object({ version: z.int(), weights: BlobRef })),
  outgoing: z.optional(Outgoing),
  /** The hash of the tensors that the job's latest task left for the next. */
  local_tensors: z.optional(z.string()),
  /** The generation of the `ExampleStore` that those tensors and the latest answer came from. */
  store_generation: z.optional(z.string()),
  /** The host's latest answer to a check-in, if it said that it has no more work for this device. */
  ended_as: z.optional(z.enum(["finished", "retired"])),
  /** Whether the device has taken a task in a private job, whose host counts participations by this credential. */
  counted: z.optional(z.boolean()),
  /** Whether the ledger's backup shows that the device took part in this job under a credential that is now gone. */
  lost_id: z.optional(z.boolean()),
  population: z.optional(Population),
});
type Membership = z.infer<typeof Membership>;

/** The part of a ledger that its backup holds. */
const LedgerTotals = z.object({ mu_squared: z.number(), central_mu_squared: z.number(), unprotected: z.boolean() });
export type LedgerTotals = z.infer<typeof LedgerTotals>;

const Content = z.object({
  device: z.object({
    ledger: z.object({
      releases: z.int(),
      mu_squared: z.number(),
      central_mu_squared: z.optional(z.number()),
      unprotected: z.optional(z.int()),
    }),
  }),
  /** The owner's privacy policy as JSON, which holds until it is replaced, or null if there is none. */
  policy: z.nullable(z.string()),
  /** The ledger as it stood when it last agreed with its backup. */
  backed_up: z.optional(LedgerTotals),
  /** The detached files of the job that was last loaded. They outlast that job, since the next may list them too. */
  last_loaded: z.optional(z.array(z.string())),
  jobs: z.record(z.string(), Membership),
});
type Content = z.infer<typeof Content>;

/** The wrapper of the content, which is the same in every format. */
const Envelope = z.object({
  format_version: z.int().check(z.positive()),
  sha256: z.optional(z.string()),
  memory: z.optional(z.unknown()),
});

/** What a save changes beside the job's membership. */
interface OtherChanges {
  readonly device?: DeviceState;
  readonly policy?: string | null;
  readonly backedUp?: LedgerTotals;
  /** The new content of some of the job's files. Null deletes one. */
  readonly files?: Partial<Record<FileKind, Uint8Array | null>>;
  /** Detached files to store, by hash. The membership must list them. */
  readonly detached?: Readonly<Record<string, Uint8Array>>;
  readonly lastLoaded?: string[];
}

/** The storage and its content, which the views of a population and of its jobs share. */
interface Document {
  readonly storage: Storage;
  content: Content;
}

/**
 * The view of the storage for one job or population. Open it afresh under the lock before saving, since another tab may
 * have written.
 */
export class ClientState {
  /** The view's key in the storage. A new address or a new token leaves it the same. */
  readonly job: string;
  /** The view of the population, if this is the view of one of its jobs. */
  readonly parent: ClientState | undefined;
  readonly #document: Document;
  readonly #link: JoinLink;
  #unsaved: Membership | undefined;
  /** The local tensors as they were last read. A task that gives the same ones back costs no write of them. */
  #localTensors: Tensors | undefined;

  static async open(storage: Storage, link: JoinLink): Promise<ClientState> {
    const job = `${link.id}.${link.signer}`;
    const content = await load(storage, job);
    // A bundle is fetched only after a credential has been stored, so this storage is not a new one.
    if (!content && (await storage.get(`${job}/bundle`))) throw ledgerLost("This device's memory is missing");
    return new ClientState({ storage, content: content ?? { device: FRESH_STATE, policy: null, jobs: {} } }, link, job);
  }

  private constructor(document: Document, link: JoinLink, job: string, parent?: ClientState) {
    this.#document = document;
    this.#link = link;
    this.job = job;
    this.parent = parent;
  }

  get #content(): Content {
    return this.#document.content;
  }

  /** Return the view of one of this population's jobs. */
  ofJob(id: string): ClientState {
    return new ClientState(this.#document, this.#link, `${this.job}.${id}`, this);
  }

  /** The ids of this population's jobs of which the storage holds anything, the least recently saved first. */
  get jobIds(): string[] {
    const prefix = `${this.job}.`;
    return Object.keys(this.#content.jobs).flatMap((key) => (key.startsWith(prefix) ? key.slice(prefix.length) : []));
  }

  /** The population that this view is of, or that its job belongs to. A job with a link of its own has an empty one. */
  get population(): Population {
    return (this.parent ?? this).membership.population ?? { keys: KeyHistory.parse({}), floors: [] };
  }

  /** Return whose signatures count. */
  signers(keys = this.population.keys): Promise<Signers> {
    return signersOf(keys, this.#link.id, this.#link.signer);
  }

  get device(): DeviceState {
    return this.#content.device;
  }

  get policy(): string | undefined {
    return this.#content.policy ?? undefined;
  }

  get backedUp(): LedgerTotals | undefined {
    return this.#content.backed_up;
  }

  get isMember(): boolean {
    return Object.hasOwn(this.#content.jobs, this.job);
  }

  /** The device's part in this job. One that has not joined gets a new credential, which the next save stores. */
  get membership(): Membership {
    this.#unsaved ??= { credential: newCredential(), updates: 0 };
    const own = this.#content.jobs[this.job] ?? this.#unsaved;
    if (!this.parent) return own;
    const { credential, session } = this.parent.membership;
    return { ...own, credential, session };
  }

  /** Return the state that a task of this job starts from, or undefined if its local tensors are lost or damaged. */
  async taskState(): Promise<DeviceState | undefined> {
    const hash = this.membership.local_tensors;
    const bytes = hash ? await this.read("kept", hash) : undefined;
    this.#localTensors = bytes && decode(bytes).tensors;
    return hash && !bytes ? undefined : { ...this.device, kept: this.#localTensors };
  }

  /** Return the job's file of this kind, or undefined if it is missing or has none of these hashes. */
  read(kind: FileKind, ...hashes: string[]): Promise<Uint8Array | undefined> {
    return this.#readIntact(`${this.job}/${kind}`, hashes);
  }

  /** Return a detached file, whichever job stored it, or undefined if it is missing or damaged. */
  readDetached(hash: string): Promise<Uint8Array | undefined> {
    return this.#readIntact(detachedKey(hash), [hash]);
  }

  /** Return the storage's free bytes. If they are fewer than `wanted`, what was kept only for reuse goes first. */
  async freeBytes(wanted: number, keeping: string[]): Promise<number | undefined> {
    const { storage } = this.#document;
    const free = await storage.freeBytes?.();
    const { last_loaded: reusable = [] } = this.#content;
    if (free === undefined || free >= wanted || reusable.every((hash) => keeping.includes(hash))) return free;
    await this.save({}, { lastLoaded: reusable.filter((hash) => keeping.includes(hash)) });
    return storage.freeBytes?.();
  }

  /** Note that this job is the last to have been loaded, and that it needs these detached files. */
  async markLoaded(detached: string[]): Promise<void> {
    const isNoted = [this.membership.detached, this.#content.last_loaded].every(
      (each = []) => `${each}` === `${detached}`,
    );
    if (!isNoted) await this.save({ detached }, { lastLoaded: detached });
  }

  /**
   * Erase what these jobs of the population have left, now that they have ended. The detached files stay that another
   * job needs or that were last loaded, and so do the counts and the local tensors of the latest jobs.
   */
  async evict(ids: readonly string[], { keepsTensors = true } = {}): Promise<void> {
    const jobs = ids.map((id) => this.ofJob(id));
    const remembered = jobs.filter(({ membership }) => membership.counted).slice(-ENDED_JOBS_COUNTED);
    const personal = jobs
      .filter(({ membership }) => keepsTensors && membership.local_tensors)
      .slice(-ENDED_JOBS_PERSONAL);
    for (const job of jobs) {
      const { credential, updates, counted, welcome, outgoing, local_tensors, store_generation } = job.membership;
      const bare = { credential, updates, counted };
      if (personal.includes(job)) {
        const files = { bundle: null, weights: null, outbox: null };
        if (welcome || outgoing) await job.#write({ ...bare, local_tensors, store_generation }, { files });
      } else if (!remembered.includes(job)) await job.#write(undefined, { files: NO_FILES });
      else if (welcome || outgoing || local_tensors) await job.#write(bare, { files: NO_FILES });
    }
  }

  /** Store these changes to what the device knows of its population. */
  savePopulation(changes: Partial<Population>): Promise<void> {
    return this.save({ population: { ...this.population, ...changes } });
  }

  /** Store these changes to the membership, and any others, in one write. */
  save(changes: Partial<Membership>, others: OtherChanges = {}): Promise<void> {
    return this.#write({ ...this.membership, ...changes }, others);
  }

  /** Store a task's answer, its privacy charge and the tensors that it leaves, in one write. */
  async saveAnswer(outgoing: Outgoing, outbox: Uint8Array, { kept: tensors, ...device }: DeviceState): Promise<void> {
    const changes = { outgoing, session: answered(this.membership.session) };
    if (!tensors || tensors === this.#localTensors) return this.save(changes, { device, files: { outbox } });
    const kept = encode(tensors);
    return this.save({ ...changes, local_tensors: await sha256(kept) }, { device, files: { outbox, kept } });
  }

  /** Erase the last answer, sent or not, and the tensors that tasks have left. */
  async forget(): Promise<void> {
    for (const id of this.jobIds) await this.ofJob(id).forget();
    const { outgoing, local_tensors } = this.membership;
    if (!outgoing && !local_tensors) return;
    await this.save({ local_tensors: undefined }, { files: { outbox: null, kept: null } });
  }

  /** Erase all that belongs to the job or population. With `keepsId`, the credential and its counts stay. */
  async leave(keepsId: boolean): Promise<void> {
    await this.evict(this.jobIds, { keepsTensors: false });
    if (!keepsId) for (const id of this.jobIds) await this.ofJob(id).#write(undefined, {});
    const { credential, updates, session, counted } = this.membership;
    const kept = keepsId ? { credential, updates, session, counted } : undefined;
    await this.#write(kept, { files: NO_FILES, lastLoaded: [] });
  }

  async #readIntact(key: string, hashes: string[]): Promise<Uint8Array | undefined> {
    const bytes = await this.#document.storage.get(key);
    return bytes && hashes.includes(await sha256(bytes)) ? bytes : undefined;
  }

  async #write(membership: Membership | undefined, changes: OtherChanges): Promise<void> {
    const { device = this.device, policy = this.#content.policy, backedUp = this.backedUp } = changes;
    const { files = {}, detached = {}, lastLoaded = this.#content.last_loaded } = changes;
    const { [this.job]: _, ...otherJobs } = this.#content.jobs;
    const jobs = membership ? { ...otherJobs, ...this.#recordsOf(membership) } : otherJobs;
    const memory = { device, policy, backed_up: backedUp, last_loaded: lastLoaded, jobs };
    const envelope = jsonBytes({ format_version: STATE_FORMAT, sha256: await sha256(jsonBytes(memory)), memory });
    const entries = Object.entries(files).map(([kind, bytes]) => [`${this.job}/${kind}`, bytes] as const);
    const wanted = detachedIn(memory);
    const evicted = detachedIn(this.#content).filter((hash) => !wanted.includes(hash));
    const shared = [...evicted.map((hash) => [hash, null] as const), ...Object.entries(detached)];
    const sharedEntries = shared.map(([hash, bytes]) => [detachedKey(hash), bytes] as const);
    await this.#document.storage.write(new Map([...entries, ...sharedEntries, [KEY, envelope]]));
    this.#document.content = memory;
    this.#unsaved = undefined;
  }

  /**
   * Return the records that store a membership. A population's record takes the session of each of its jobs, which thus
   * never runs backwards, however long ago the job was erased. It also sums their updates.
   */
  #recordsOf(membership: Membership): Content["jobs"] {
    if (!this.parent) return { [this.job]: membership };
    const before = this.parent.membership;
    const { session = before.session, ...own } = membership;
    const updates = before.updates + own.updates - this.membership.updates;
    return {
      [this.parent.job]: { ...before, session, updates, counted: before.counted || own.counted },
      [this.job]: own,
    };
  }
}

export const floorsOf = ({ population }: ClientState): Policy[] => population.floors.map((floor) => JSON.parse(floor));

/** List the detached files that the storage keeps. */
const detachedIn = ({ jobs, last_loaded = [] }: Content): string[] => [
  ...last_loaded,
  ...Object.values(jobs).flatMap(({ detached = [] }) => detached),
];

/** List the jobs and the populations that the storage has joined, and has not left. */
export async function joinedJobs(storage: Storage): Promise<Pick<JoinLink, "id" | "signer">[]> {
  return Object.entries((await load(storage))?.jobs ?? {})
    .filter(([, { welcome, self_tested, population }]) => welcome || self_tested || population?.device)
    .map(([key]) => key.split("."))
    .filter((parts) => parts.length === 2)
    .map(([id = "", signer = ""]) => ({ id, signer }));
}

/** Read, verify and migrate the stored content. Return undefined if there is none. Nothing is written. */
async function load(storage: Storage, job?: string): Promise<Content | undefined> {
  const stored = await storage.get(KEY);
  if (!stored) return undefined;
  const envelope = Envelope.safeParse(parseJson(stored)).data;
  if (envelope && envelope.format_version > STATE_FORMAT) {
    throw new EdgeError("This device's memory was written by a newer release. Update the app, or reload the page.");
  }
  const isIntact = envelope?.memory && envelope.sha256 === (await sha256(jsonBytes(envelope.memory)));
  const migrated = isIntact && (await migrate(envelope.memory, envelope.format_version, { storage, job }));
  const content = Content.safeParse(migrated).data;
  if (!content) throw ledgerLost("This device's memory is damaged");
  return content;
}

/** Draw 32 random bytes, and return them in URL-safe base64. */
function newCredential(): string {
  const base64 = btoa(String.fromCharCode(...randomBytes(32)));
  return base64.replace(/\+/g, "-").replace(/\//g, "_").replace("=", "");
}
