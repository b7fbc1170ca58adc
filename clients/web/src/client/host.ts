/** The requests of the protocol, and what each kind of answer means to a device. */

import { concatBytes } from "@noble/hashes/utils.js";
import type * as z from "zod/mini";
import { KeyHistory } from "../bundle/signers.ts";
import { EdgeError, Refused } from "../errors.ts";
import { jsonBytes, parseJson } from "../files.ts";
import type { Idle } from "../pipeline/readiness.ts";
import { isOfPopulation, type JoinLink, SESSION_HEADER, TICKET_HEADER } from "../protocol/link.ts";
import {
  Acknowledgement,
  type BlobRef,
  CheckInResponse,
  type Enrolment,
  EnrolmentResponse,
  LeaveResponse,
  Refusal,
} from "../protocol/messages.ts";
import { Listing, Member, type MemberEnrolment } from "../protocol/population.ts";
import {
  exchange,
  type Fetch,
  HostBusy,
  HostUnavailable,
  type Incoming,
  type Outbound,
  ProxyRefusal,
} from "./transport.ts";

const MAX_ANSWER_BYTES = 1 << 20;
const MAX_MESSAGE = 500;

/** The statuses with which a proxy refuses a request for its size or form, and so will never take it. */
const FINAL_STATUSES = [411, 413, 414, 415, 431];
/** The statuses that seldom pass. 404 is not one, since some proxies answer it while the host behind them restarts. */
const BLOCKING_STATUSES = [...FINAL_STATUSES, 301, 308, 400, 401, 403, 405, 406, 407, 410, 422, 426, 451, 501, 505];

/** A blob on its way. It outlives a broken connection, so that the next request asks only for the rest. */
export interface Download {
  readonly blob: BlobRef;
  readonly bytes: Uint8Array;
  done: number;
}

/** Makes the protocol's requests. Each throws `Refused`, `HostUnavailable` or `Aborted` unless it succeeds. */
export class HostClient {
  readonly #link: JoinLink;
  readonly #fetch: Fetch;
  readonly #signal: AbortSignal;
  readonly #session: (() => string) | undefined;

  constructor(link: JoinLink, fetch: Fetch, signal: AbortSignal, session?: () => string) {
    this.#session = session;
    this.#link = link;
    this.#fetch = fetch;
    this.#signal = signal;
  }

  /** Return the client for one of this population's jobs, where a member's credential serves as the token. */
  ofJob(id: string, credential: string): HostClient {
    return new HostClient({ ...this.#link, id, token: credential }, this.#fetch, this.#signal, this.#session);
  }

  enrol(enrolment: Enrolment): Promise<EnrolmentResponse> {
    return this.#enrol(EnrolmentResponse, enrolment);
  }

  enrolMember(enrolment: MemberEnrolment): Promise<Member> {
    return this.#enrol(Member, enrolment);
  }

  /** Check in with a population. */
  listing(credential: string): Promise<Listing> {
    return this.#ask(Listing, "check-in", { method: "POST", headers: bearer(credential) });
  }

  keys(credential: string): Promise<KeyHistory> {
    return this.#ask(KeyHistory, "keys", { method: "GET", headers: bearer(credential) });
  }

  checkIn(credential: string, lastTicket?: string): Promise<CheckInResponse> {
    const shown = lastTicket && { [TICKET_HEADER]: encodeURIComponent(lastTicket) };
    const headers = { ...this.#asMember(credential), ...shown };
    return this.#ask(CheckInResponse, "check-in", { method: "POST", headers });
  }

  /** Say that this device takes no training task for now, and hear whether the job goes on. */
  standBy(credential: string, reason: Idle["reason"] | `too_little_${"memory" | "disk"}`): Promise<CheckInResponse> {
    return this.#ask(CheckInResponse, `stand-by/${reason}`, { method: "POST", headers: this.#asMember(credential) });
  }

  upload(credential: string, ticket: string, body: Uint8Array): Promise<Acknowledgement> {
    const headers = { ...this.#asMember(credential), "Content-Type": "application/octet-stream" };
    return this.#ask(Acknowledgement, `reports/${encodeURIComponent(ticket)}`, { method: "PUT", headers, body });
  }

  async leave(credential: string): Promise<void> {
    await this.#ask(LeaveResponse, "leave", { method: "POST", headers: this.#asMember(credential) });
  }

  /** Carry `download` on to the end of what the host serves, and never a byte past its size. Nothing is verified. */
  download(credential: string, download: Download, onProgress: () => void): Promise<void> {
    const { blob, bytes, done } = download;
    const headers = { ...this.#asMember(credential), ...(done > 0 && { Range: `bytes=${done}-` }) };
    const request = { method: "GET", headers, expected: blob.size - done } as const;
    return this.#request(`blobs/${blob.sha256}`, request, async (incoming) => {
      const { status } = incoming;
      if (status === 416) return;
      if ((status !== 200 && status !== 206) || incoming.headers.get("Content-Type")?.startsWith("text/html")) {
        throw this.#failure(incoming, await jsonOf(incoming));
      }
      if (status === 200) download.done = 0; // A proxy may ignore the range.
      for await (const chunk of incoming.chunks) {
        const wanted = chunk.subarray(0, blob.size - download.done);
        bytes.set(wanted, download.done);
        download.done += wanted.length;
        onProgress();
        if (wanted.length < chunk.length) return;
      }
    });
  }

  /** Return the patch to `blob` from the weights with the hash `held`, or undefined if none comes. */
  async patch(credential: string, blob: BlobRef, held: string): Promise<Uint8Array | undefined> {
    const request = { method: "GET", headers: this.#asMember(credential), expected: blob.size } as const;
    try {
      return await this.#request(`blobs/${blob.sha256}/since/${held}`, request, async (incoming) =>
        incoming.status === 200 ? bytesOf(incoming, blob.size) : undefined,
      );
    } catch (error) {
      if (error instanceof HostUnavailable) return undefined;
      throw error;
    }
  }

  #enrol<T>(expected: z.ZodMiniType<T>, enrolment: Enrolment | MemberEnrolment): Promise<T> {
    const headers = { ...bearer(this.#link.token), "Content-Type": "application/json" };
    return this.#ask(expected, "devices", { method: "POST", headers, body: jsonBytes(enrolment) });
  }

  #asMember(credential: string): Record<string, string> {
    return { ...bearer(credential), ...(this.#session && { [SESSION_HEADER]: this.#session() }) };
  }

  #request<T>(path: string, request: Omit<Outbound, "signal">, read: (incoming: Incoming) => Promise<T>): Promise<T> {
    const url = `${this.#link.base}/v1/${isOfPopulation(this.#link) ? "populations" : "jobs"}/${this.#link.id}/${path}`;
    return exchange(this.#fetch, url, { ...request, signal: this.#signal }, read);
  }

  #ask<T>(expected: z.ZodMiniType<T>, path: string, request: Omit<Outbound, "signal">): Promise<T> {
    return this.#request(path, request, async (incoming) => {
      const content = await jsonOf(incoming);
      if (incoming.status < 200 || incoming.status >= 300) throw this.#failure(incoming, content, request.body);
      const answer = expected.safeParse(content, { reportInput: true });
      if (answer.success) return answer.data;
      if (!answer.error.issues.every(isFromNewerHost)) throw this.#failure(incoming, content);
      throw new EdgeError(`${this.#link.base} needs a newer release of this app. Update it, or reload the page.`);
    });
  }

  /** Make the error for an answer. Only a typed refusal is the host's own; any other comes from a proxy or a portal. */
  #failure({ status, headers }: Incoming, content: unknown, sent?: Uint8Array): Error {
    const refusal = Refusal.safeParse(content).data;
    if (!refusal) {
      const hint = headers.get("Retry-After") ?? "";
      const retryAfter = /^\d+$/.test(hint) ? Number(hint) : undefined;
      const foreign = `an answer with HTTP status ${status} was not the host's own, or not whole`;
      if (!BLOCKING_STATUSES.includes(status)) return new HostUnavailable(foreign, retryAfter);
      const reason = `a proxy refused a request of ${sent?.length ?? 0} bytes with HTTP status ${status}`;
      const isFinal = FINAL_STATUSES.includes(status) && retryAfter === undefined;
      return isFinal ? new EdgeError(cannotGetThrough(reason)) : new ProxyRefusal(reason, retryAfter);
    }
    const [message, retryAfter] = [refusal.message.slice(0, MAX_MESSAGE), refusal.retry_after ?? undefined];
    if (retryAfter !== undefined || status >= 500) return new HostBusy(message, retryAfter);
    return new Refused(`${this.#link.base} refused this device: ${message}`, refusal.code);
  }
}

/** Word the message for a device whose requests a proxy keeps refusing. */
export const cannotGetThrough = (reason: string): string =>
  `This device cannot get through to the host: ${reason}. Ask the host's operator to let such requests through, of ` +
  "any size (in nginx, `client_max_body_size 0`), and start again. Any unsent update is kept, and goes first.";

const bearer = (secret: string) => ({ Authorization: `Bearer ${secret}` });

/** Whether a response's fault is an unknown key or word, as a newer host would send, and not mere noise. */
const isFromNewerHost = (issue: z.core.$ZodIssue): boolean =>
  issue.code === "unrecognized_keys" || (issue.code === "invalid_value" && typeof issue.input === "string");

/** Read a response as JSON, or return undefined if it is not JSON or is too long for an answer. */
async function jsonOf(incoming: Incoming): Promise<unknown> {
  const bytes = await bytesOf(incoming, MAX_ANSWER_BYTES);
  return bytes && parseJson(bytes);
}

async function bytesOf({ chunks }: Incoming, limit: number): Promise<Uint8Array | undefined> {
  const parts: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of chunks) {
    size += chunk.length;
    if (size > limit) return undefined;
    parts.push(chunk);
  }
  return concatBytes(...parts);
}
