/**
 * Reading the `.edge` zip. Nothing in one is used before its signature and hash have been checked.
 *
 * A *lean* bundle is the same zip without its two *detached* files, the frozen and the starting weights. The signed
 * manifest still lists their hashes, so they can travel apart from it, and jobs that have the same ones can share them.
 */

import { hexToBytes } from "@noble/hashes/utils.js";
import * as z from "zod/mini";
import { toDotPath } from "zod/v4/core";
import { BundleError } from "../errors.ts";
import { extract, parseJson, sha256, sizesIn } from "../files.ts";
import { unsupportedIn } from "../privacy/guarantee.ts";
import { decode, decodeParts, type Parts } from "../safetensors.ts";
import type { Tensors } from "../tensors.ts";
import { FORMAT_VERSION, Manifest, stagesOf } from "./manifest.ts";
import { MIGRATED_VERSION, migrate, unjudgedAnswers } from "./migration.ts";
import { accepts, isSigned, type Signers } from "./signers.ts";

const MANIFEST = "manifest.json";
const SIGNATURE = "manifest.sig";
const TRAIN_CONFIG = "train_config.json";
const LOCAL = "local.safetensors";
const FROZEN = "frozen.safetensors";
export const WEIGHTS = "weights.safetensors";
const DETACHED = [FROZEN, WEIGHTS];

const MAX_UNPACKED_BYTES = 4 * 2 ** 30;
const MAX_MANIFEST_BYTES = 16 * 2 ** 20;
const MAX_FILES = 1024;

/** The one field that a manifest of any format has. */
const Signed = z.looseObject({ signer: z.string() });
type Fields = Record<string, unknown>;

export interface Bundle {
  readonly manifest: Manifest;
  /** The answers of the self-test that this client cannot judge. */
  readonly unjudged: readonly string[];
  /** Version 0 of every tensor that is neither frozen nor local. */
  readonly startingWeights: Tensors;
  /** A frozen tensor that is stored narrow is here in parts, each named `NAME:PART`. */
  readonly frozen: Parts;
  /** The values that each device's local tensors start from. */
  readonly local: Tensors;
  read(name: string): Uint8Array;
  /** List the name and the signed hash of each file that a lean bundle has yet to `attach`. */
  lacking(): [name: string, sha256: string][];
  /** Verify `content` as the detached file `name`, and keep it. */
  attach(name: string, content: Uint8Array): Promise<void>;
}

interface OpenOptions {
  /** The one engine whose programs are kept. Those for others are only verified. */
  readonly engine?: string;
  readonly mayBeLean?: boolean;
}

/** Open and verify a bundle. A key inside one proves nothing, so pass the `signers`, or the one fingerprint, to expect. */
export function openBundle(bytes: Uint8Array, signers: Signers | string, options: OpenOptions = {}): Promise<Bundle> {
  return explainingDamage(async () => {
    const names = index(bytes);
    const fields = await signedFields(bytes, typeof signers === "string" ? { current: signers } : signers);
    const isMigrated = fields.format_version === MIGRATED_VERSION;
    const manifest = manifestOf(isMigrated ? await migrated(fields, bytes) : fields);
    const files = await verifiedFiles(bytes, names, manifest, options);
    return bundleOf(manifest, files, isMigrated ? unjudgedAnswers(manifest) : []);
  });
}

function bundleOf(manifest: Manifest, files: Map<string, Uint8Array>, unjudged: readonly string[]): Bundle {
  const read = (name: string) => files.get(name) ?? missing(name);
  const tensors = new Map<string, Tensors>();
  let frozen: Parts | undefined;
  const take = (name: string, content: Uint8Array) => {
    if (name === FROZEN) frozen = decodeParts(content).parts;
    else tensors.set(name, decode(content).tensors);
  };
  for (const name of [...DETACHED, LOCAL]) if (files.has(name)) take(name, read(name));
  const detached = DETACHED.map((name): [string, string] => [name, manifest.files[name] ?? missing(name)]);
  return {
    manifest,
    unjudged,
    get startingWeights() {
      return tensors.get(WEIGHTS) ?? missing(WEIGHTS);
    },
    get frozen() {
      return frozen ?? missing(FROZEN);
    },
    local: tensors.get(LOCAL) ?? new Map(),
    read,
    lacking: () => detached.filter(([name]) => !files.has(name)),
    attach: (name, content) =>
      explainingDamage(async () => {
        await verifyHash(manifest, name, content);
        take(name, content);
        files.set(name, content);
      }),
  };
}

async function explainingDamage<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    throw cause instanceof BundleError ? cause : damaged("it is not a whole bundle", cause);
  }
}

/** Validate a signed document. One that does not fit `schema` is not damaged: it is ill made, or of a later release. */
export function parseSigned<T>(schema: z.ZodMiniType<T>, document: unknown, file: string): T {
  const { success, data, error } = schema.safeParse(document);
  if (success) return data;
  const [issue] = error.issues;
  const place = [...(issue?.path ?? []), ...(issue?.code === "unrecognized_keys" ? issue.keys.slice(0, 1) : [])];
  if (issue?.code === "custom") {
    throw new BundleError(
      `the bundle is ill made: in ${file}, ${toDotPath(place)}: ${issue.message}; package it again`,
    );
  }
  throw new BundleError(`the bundle needs a newer release: in ${file}, ${toDotPath(place)} is not understood`);
}

/** List the names in the zip, and check them against the limits before anything is unpacked. */
function index(bytes: Uint8Array): string[] {
  const sizes = sizesIn(bytes);
  let total = 0;
  for (const [name, size] of sizes) {
    if (/^\.|[/\\:]/.test(name)) throw damaged("it holds an unsafe name");
    if ((name === MANIFEST || name === SIGNATURE) && size > MAX_MANIFEST_BYTES) {
      throw damaged(`${name} is past the limit of ${MAX_MANIFEST_BYTES / 2 ** 20} MiB`);
    }
    total += size;
  }
  if (sizes.size > MAX_FILES || total > MAX_UNPACKED_BYTES) {
    throw damaged(`it is past the limit of ${MAX_FILES} files and ${MAX_UNPACKED_BYTES / 2 ** 30} GiB`);
  }
  return [...sizes.keys()];
}

const unpack = (bytes: Uint8Array, name: string): Uint8Array => extract(bytes, name) ?? missing(name);

async function signedFields(bytes: Uint8Array, signers: Signers): Promise<Fields> {
  const [signed, signature] = [unpack(bytes, MANIFEST), unpack(bytes, SIGNATURE)];
  const fields = Signed.parse(parseJson(signed));
  const key = hexToBytes(fields.signer);
  if (!isSigned(signed, signature, key)) {
    throw damaged("its signature does not match its manifest");
  }
  if (!(await accepts(signers, key, signed))) {
    throw new BundleError(
      `the bundle was not signed by the expected key, ${signers.current}; get a fresh link from its publisher`,
    );
  }
  return fields;
}

async function migrated(fields: Fields, bytes: Uint8Array): Promise<Fields> {
  const config = unpack(bytes, TRAIN_CONFIG);
  await verifyHash(fields as Manifest, TRAIN_CONFIG, config);
  return migrate(fields, parseJson(config));
}

function manifestOf(fields: Fields): Manifest {
  if (fields.format_version !== FORMAT_VERSION) {
    throw new BundleError(
      `the bundle has format ${fields.format_version}, and this release reads ${FORMAT_VERSION}; upgrade it`,
    );
  }
  const declined = unsupportedIn(fields.privacy);
  if (declined) {
    throw new BundleError(`the job's privacy needs ${declined}, which this client cannot do; use edge-device`);
  }
  return parseSigned(Manifest, fields, MANIFEST);
}

async function verifiedFiles(
  bytes: Uint8Array,
  names: string[],
  manifest: Manifest,
  { engine, mayBeLean }: OpenOptions,
) {
  const unwanted = engine ? programsForOthers(manifest, engine) : [];
  const listed = [MANIFEST, SIGNATURE, ...Object.keys(manifest.files)];
  const stray = names.find((name) => !listed.includes(name));
  if (stray !== undefined) throw damaged(`its files differ from its manifest in ${stray.slice(0, 80)}`);
  const files = new Map<string, Uint8Array>();
  for (const name of Object.keys(manifest.files)) {
    if (mayBeLean && DETACHED.includes(name) && !names.includes(name)) continue;
    const file = unpack(bytes, name);
    await verifyHash(manifest, name, file);
    if (!unwanted.includes(name)) files.set(name, file);
  }
  return files;
}

async function verifyHash({ files }: Manifest, name: string, content: Uint8Array): Promise<void> {
  if ((await sha256(content)) !== files[name]) throw damaged(`${name} does not match its hash`);
}

const programsForOthers = (manifest: Manifest, engine: string): string[] =>
  stagesOf(manifest).flatMap(({ files }) => Object.values(files).filter((file) => file !== files[engine]));

function missing(name: string): never {
  throw damaged(`it has no ${name}`);
}

const damaged = (reason: string, cause?: unknown) =>
  new BundleError(`the bundle is truncated or altered: ${reason}; fetch a fresh copy`, { cause });
