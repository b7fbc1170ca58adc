/**
 * The examples that a device keeps out of training, to score versions on.
 *
 * An example is held back if a hash of its features is below the share. So it keeps its side whatever becomes of the
 * other rows, or of its label, and a few copies of it are on one side. Further copies are split like new examples,
 * since a common input might otherwise never be trained on.
 *
 * By time, a device holds back its latest examples, but for those that tie with one that trains. It notes the latest
 * time that it has trained on, and scores nothing from before then. Examples with no times are taken to be in order.
 *
 * A bundle from the first release holds back by row, and its run must go on doing so. Wherever the order of rows
 * decides, a device notes what it trains on, and scores none of that if its rows move.
 */

import { sha256 } from "@noble/hashes/sha2.js";
import type { Manifest } from "../bundle/manifest.ts";
import type { Task } from "../protocol/messages.ts";
import { type Batch, bytesOf, numbersOf, rowsOf, select, spanOf, type Tensor, tensorOf } from "../tensors.ts";
import { type DeviceState, keeping, keptBy } from "./state.ts";

const OWNER = "holdout";
const [TRAINED, TRAINED_ON_ALL, TRAINED_UNTIL] = ["trained", "trained_on_all", "trained_until"];
const GOLDEN = 2_654_435_761;
const COPIES_KEPT_TOGETHER = 4;

/** Hash each example to 32 bits: the sum, over its features, of the first four bytes of each one's SHA-256. */
function fingerprints(examples: Batch): Uint32Array {
  const total = new Uint32Array(rowsOf(examples));
  for (const feature of examples.features.values()) {
    // Values are hashed as float32, however they were stored. Adding zero turns -0 into 0.
    const values = Float32Array.from(numbersOf(feature), (value) => value + 0);
    total.forEach((sum, row) => {
      const digest = sha256(bytesOf({ data: values.subarray(...spanOf(feature, row)) }));
      total[row] = sum + new DataView(digest.buffer, digest.byteOffset).getUint32(0, true);
    });
  }
  return total;
}

/** Move each repeat of a hash past the first few on by the golden ratio, which spreads the repeats evenly. */
function spreadCopies(hashes: Uint32Array): Uint32Array {
  const copies = new Map<number, number>();
  return hashes.map((hash) => {
    const copy = (copies.get(hash) ?? 0) + 1;
    copies.set(hash, copy);
    return hash + Math.imul(Math.max(copy - COPIES_KEPT_TOGETHER, 0), GOLDEN);
  });
}

interface ExampleSelection {
  readonly examples: Batch;
  /** Add to `state` what must be remembered of a task that has trained on these examples. */
  keptIn(state: DeviceState): DeviceState;
}

/** Select the examples that a task of this kind works on. An app with `test` examples of its own holds none back. */
export function examplesFor(
  kind: Task["kind"],
  { holdout, holdout_by }: Pick<Manifest, "holdout" | "holdout_by">,
  before: DeviceState,
  all: Batch,
  test?: Batch,
): ExampleSelection {
  const [wantsHeld, notes] = [kind === "evaluate", keptBy(OWNER, before)];
  const chosen = (examples: Batch, ...news: [string, Tensor][]): ExampleSelection => ({
    examples,
    keptIn: (state) => (news.length ? keeping(OWNER, new Map([...notes, ...news]), state) : state),
  });
  if (test && rowsOf(test) > 0) {
    if (wantsHeld) return chosen(test);
    // Note that all were trained on, so that none is scored if the app later drops its test examples.
    return holdout && !notes.has(TRAINED_ON_ALL)
      ? chosen(all, [TRAINED_ON_ALL, tensorOf("bool", [], [1])])
      : chosen(all);
  }
  if (holdout === undefined) return chosen(all);
  const trainable = Math.max(rowsOf(all) - Math.floor(holdout * rowsOf(all) + 0.5), 1);
  if (holdout && holdout_by === "time" && all.times) {
    // A device's state holds no float64, so the note has that number's bits.
    const [times, note] = [Float64Array.from(all.times), notes.get(TRAINED_UNTIL)];
    const [noted = -Infinity] = note ? new Float64Array(bytesOf(note).slice().buffer) : [];
    const until = Math.max(noted, times.slice().sort()[trainable - 1] ?? -Infinity);
    const rows = [...times.keys()].filter((row) => (times[row] as number) > until === wantsHeld);
    if (wantsHeld) return chosen(select(all, notes.has(TRAINED_ON_ALL) ? [] : rows));
    const data = new BigInt64Array(Float64Array.of(until).buffer);
    return chosen(select(all, rows), [TRAINED_UNTIL, { dtype: "int64", shape: [1], data }]);
  }
  const [hashes, byRow] = [fingerprints(all), holdout_by !== "content"];
  const draws = byRow ? hashes.map((_, row) => Math.imul(row + 1, GOLDEN)) : spreadCopies(hashes);
  const isHeld = (row: number) =>
    holdout_by === "time" ? row >= trainable : (draws[row] as number) / 2 ** 32 < holdout;
  const rows = [...hashes.keys()];
  const noted = notes.get(TRAINED);
  const trained = new Set(noted ? numbersOf(noted) : []);
  const isUnseen = (row: number) => !trained.has(hashes[row] as number) && !notes.has(TRAINED_ON_ALL);
  if (wantsHeld) return chosen(select(all, rows.filter(isHeld).filter(isUnseen)));
  const trainingRows = rows.filter((row) => !isHeld(row));
  const examples = select(all, trainingRows);
  if (!byRow || !holdout) return chosen(examples);
  for (const row of trainingRows) trained.add(hashes[row] as number);
  return chosen(examples, [TRAINED, tensorOf("int64", [trained.size], [...trained])]);
}
