/** Fetches blobs, and verifies their hashes. A download that was broken off resumes, for as long as the app lives. */

import { BundleError } from "../errors.ts";
import { sha256 } from "../files.ts";
import type { BlobRef } from "../protocol/messages.ts";
import type { Download } from "./host.ts";
import type { StepContext } from "./runtime.ts";
import { HostUnavailable } from "./transport.ts";

const MAX_WRONG_DOWNLOADS = 3;

export class Downloader {
  #partial: Download | undefined;
  #wrongDownloads = 0;

  /** Whether part of the blob has come already. */
  hasBegun(blob: BlobRef): boolean {
    return this.#partial?.blob.sha256 === blob.sha256;
  }

  async fetch({ state, host, emit }: StepContext, what: "bundle" | "weights" | "model", blob: BlobRef, limit: number) {
    if (blob.size > limit) {
      throw new BundleError(`The host offers ${blob.size} bytes as the ${what}, past the limit of ${limit}.`);
    }
    if (this.#partial?.blob.sha256 !== blob.sha256) this.#partial = { blob, bytes: allocate(blob.size), done: 0 };
    const download = this.#partial;
    const report = () => emit({ type: "downloading", what, done: download.done, total: blob.size });
    report();
    await host.download(state.membership.credential, download, report);
    this.#partial = undefined;
    if ((await sha256(download.bytes)) === blob.sha256) {
      this.#wrongDownloads = 0;
      return download.bytes;
    }
    if (++this.#wrongDownloads < MAX_WRONG_DOWNLOADS) throw new HostUnavailable(`the ${what} arrived damaged`);
    throw new BundleError(`What the host serves as the ${what} does not match its hash. Tell its operator.`);
  }
}

function allocate(size: number): Uint8Array {
  try {
    return new Uint8Array(size);
  } catch (cause) {
    throw new BundleError(`This job's model, at ${size} bytes, is too large for this device's memory.`, { cause });
  }
}
