/** The host's admin routes, and what they answer. The token goes in a header, and never in a URL. */

const ADMIN = "v1/admin"; // The path is relative, so it works behind any proxy.
const POLL_TIMEOUT_MS = 15_000;

export interface Job {
  id: string;
  name: string;
  population: string | null;
  submitted_at: number | null;
  state: "running" | "paused" | "finished" | "cancelled" | "privacy_budget" | "failed";
  available: boolean;
  failure: { message: string; is_final: boolean } | null;
  hindrance: { kind: "waiting" | "failing"; reason: string } | null;
  repairs: string[];
  version: number;
  /** The versions that are kept. A job whose run cannot be opened has none, and no true figures. */
  versions: number[];
  seconds_since_version: number;
  enrolled: number;
  seen: number;
  seen_seconds: number;
  working: number;
  retired: number;
  revoked: number;
  left: number;
  /** How many devices take no training task, by their reason. */
  standing_by?: Record<string, number>;
  buffered: number;
  rounds: number;
  devices_per_round: number;
  round_timeout: number;
  lr: number;
  pending: string[];
}

export interface Promotion {
  job: string;
  name: string;
  version: number;
  share: number;
  promoted_at: number;
}

export interface Floor {
  epsilon: number | null;
  delta: number;
  modes: string[];
  min_survivors: number | null;
  raw_statistics: boolean;
}

export interface Population {
  id: string;
  name: string;
  signer: string;
  floor: Floor | null;
  sign_in: { issuer: string; audience: string; keys: number } | null;
  devices: { active: number; left: number; revoked: number };
  promoted: Promotion | null;
  trial: Promotion | null;
  earlier: Promotion[];
}

export interface Device {
  id: string;
  enrolled_at: number;
  state: string;
  /** Only a job counts its devices' updates. */
  updates?: number;
}

export interface Invitation {
  link: string;
  /** The link's QR code as SVG, unless the link works only on the host's machine. */
  code: string | null;
}

/** All that a host has, at one moment. */
export interface Host {
  standing: boolean;
  populations: Population[];
  jobs: Job[];
}

/** Whatever has devices: a population or a job. */
export type Owner = Population | Job;

export const isJob = (owner: Owner): owner is Job => "state" in owner;
export const isUnderWay = (job: Job): boolean => job.state === "running" || job.state === "paused";
export const isReadable = (job: Job): boolean => job.versions.length > 0;
export const pathOf = (owner: Owner): string => (isJob(owner) ? `jobs/${owner.id}` : `populations/${owner.name}`);

export class WrongToken extends Error {}

/** The host's own refusal, in its words. Any other error means that the host was not heard. */
export class Refusal extends Error {}

export class Admin {
  readonly #token: string;

  constructor(token: string) {
    this.#token = token;
  }

  /** Fetch the host's lists, which opens no job. */
  async host(): Promise<Host> {
    const [populations, { jobs }] = await Promise.all([
      this.get<Omit<Host, "jobs">>("populations"),
      this.get<Pick<Host, "jobs">>("jobs"),
    ]);
    return { ...populations, jobs };
  }

  /** Fetch a job's report, or return null if it still has that `etag`. */
  async report(job: Job, etag: string): Promise<{ html: string; etag: string } | null> {
    const answer = await this.#poll(`${pathOf(job)}/report`, etag ? { "if-none-match": etag } : {});
    return answer.status === 304 ? null : { html: await answer.text(), etag: answer.headers.get("etag") ?? "" };
  }

  async get<T>(path: string): Promise<T> {
    return (await this.#poll(path)).json();
  }

  async post(path: string, body: object = {}): Promise<void> {
    await this.#ask(path, { method: "POST", body: JSON.stringify(body) }, { "content-type": "application/json" });
  }

  async file(path: string): Promise<File> {
    const answer = await this.#ask(path);
    const name = /filename="(.+)"/.exec(answer.headers.get("content-disposition") ?? "")?.[1];
    return new File([await answer.blob()], name ?? "download");
  }

  #poll(path: string, headers = {}): Promise<Response> {
    return this.#ask(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }, headers);
  }

  async #ask(path: string, request: RequestInit = {}, headers = {}): Promise<Response> {
    if (!/^[!-~]{1,1024}$/.test(this.#token)) throw new WrongToken(); // No header could hold such a token.
    const authorization = `Bearer ${this.#token}`;
    const answer = await fetch(`${ADMIN}/${path}`, {
      ...request,
      headers: { authorization, ...headers },
      cache: "no-store",
    });
    if (answer.status === 401) throw new WrongToken();
    if (answer.status < 400) return answer;
    const { code, message } = await answer.json(); // A proxy's own page of error throws here.
    throw code && typeof message === "string" ? new Refusal(message) : new Error(`the answer was ${answer.status}`);
  }
}
