/** Whether a device has the memory and the disk for a job, which it finds out before any large download. */

import type { Manifest } from "../bundle/manifest.ts";
import { ResourceError } from "../errors.ts";
import { isDownloaded } from "../specs.ts";
import { ARRAYS, sizeOf } from "../tensors.ts";

export interface Allowance {
  /** The bytes of memory that a job may take. By default the platform is asked, if it will say. */
  readonly maxMemory?: number;
  /** The bytes that a job's files may take. By default the storage is asked, if it will say. */
  readonly maxDisk?: number;
}

/** The largest figure that `navigator.deviceMemory` is sure to give. It stands for that much or more. */
const MOST_REPORTED_GIB = 8;

/** Return the bytes of a version's weights, before a task and after it. */
export const workingBytes = ({ weights }: Manifest): number =>
  2 * total(weights.filter(isDownloaded).map(({ dtype, shape }) => ARRAYS[dtype].BYTES_PER_ELEMENT * sizeOf(shape)));

export const total = (sizes: readonly number[]): number => sizes.reduce((sum, size) => sum + size, 0);

/** Return the most bytes that this process could have, or undefined if the platform does not say. */
export function usableMemory(): number | undefined {
  const { process, navigator } = globalThis as { process?: Partial<NodeJS.Process>; navigator?: object };
  if (process?.availableMemory && process.memoryUsage) return process.availableMemory() + process.memoryUsage.rss();
  const { deviceMemory = MOST_REPORTED_GIB } = (navigator ?? {}) as { deviceMemory?: number };
  // A browser rounds its machine's memory to the nearest power of two, so there may be half as much again.
  return deviceMemory < MOST_REPORTED_GIB ? 1.5 * deviceMemory * 2 ** 30 : undefined;
}

/** Throw unless the `needed` bytes are within what the app has `allowed`, or else within what was `found`. */
export function requireRoom(resource: "memory" | "disk", needed: number, allowed?: number, found?: number): void {
  const available = allowed ?? found;
  if (available === undefined || needed <= available) return;
  const [wanted, held] = [Math.ceil(needed / 1e6), Math.floor(available / 1e6)].map((size) =>
    size.toLocaleString("en"),
  );
  const [has, fix] = allowed === undefined ? ["has", "Free some"] : ["is allowed", "Raise the app's limit"];
  const problem = `This job needs ${wanted} MB of ${resource}, and this device ${has} ${held} MB.`;
  throw new ResourceError(`${problem} ${fix}, or ask the host's operator for a smaller job.`, {
    resource,
    needed,
    available,
  });
}
