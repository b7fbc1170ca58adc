/** Private evaluation: a device's scores as one more tensor of its update, within a share of the clip norm. */

import * as z from "zod/mini";
import type { Totals } from "../interfaces.ts";
import { positiveInt } from "../specs.ts";
import type { Tensors } from "../tensors.ts";
import { clip } from "./mechanism.ts";

export const SCORES = ".scores";

/** A sum and its weight become their ratio, clamped to `bounds`. Any other totals are `size` counts. */
const BoundedScore = z.strictObject({
  name: z.string(),
  bounds: z.nullable(z.tuple([z.number(), z.number()])),
  size: positiveInt.check(z.lte(2 ** 16)),
});

export const PrivateScores = z.strictObject({
  share: z.number().check(z.gte(0.001), z.lte(0.9)),
  /** The loss comes first. */
  metrics: z.array(BoundedScore).check(z.minLength(1), z.maxLength(64)),
});
export type PrivateScores = z.infer<typeof PrivateScores>;

export const sizeOfScores = ({ metrics }: PrivateScores): number => metrics.reduce((sum, { size }) => sum + size, 1);

/** Return a vector of norm at most 1: a mark that the device has scored, and then each metric's coordinates. */
export function scoreVector(terms: PrivateScores, totals: Totals | undefined, examples: number): number[] {
  const weight = totals?.get(terms.metrics[0]?.name ?? "")?.[1] ?? 0;
  if (!(examples && weight > 0)) return new Array(sizeOfScores(terms)).fill(0);
  const parts = terms.metrics.map(({ name, bounds, size }) => {
    const own = totals?.get(name);
    if (bounds) {
      const [[low, high], ratio] = [bounds, Number(own?.[0]) / Number(own?.[1])];
      return [Number.isNaN(ratio) ? 1 : (2 * (Math.max(Math.min(ratio, high), low) - low)) / (high - low) - 1];
    }
    const counts = Array.from({ length: size }, (_, at) => Number(own?.[at]) / (examples * Math.sqrt(3)));
    const norm = Math.sqrt(counts.reduce((sum, count) => sum + count * count, 0));
    return counts.map((count) => (Number.isFinite(norm) ? count / Math.max(norm, 1) : 0));
  });
  return [1, ...parts.flat()].map((value) => value / Math.sqrt(1 + parts.length));
}

/** Clip the scores and the rest of an update apart, so that together they lie within the norm. */
export function clipWithScores({ share }: PrivateScores, update: Tensors, clipNorm: number): Tensors {
  const part = (isScores: boolean) => new Map([...update].filter(([name]) => (name === SCORES) === isScores));
  return new Map([
    ...clip(part(false), clipNorm * Math.sqrt(1 - share)),
    ...clip(part(true), clipNorm * Math.sqrt(share)),
  ]);
}
