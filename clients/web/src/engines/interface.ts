/** What the device needs of an inference runtime, and what a task's components may ask of a model. */

import type { Bundle } from "../bundle/archive.ts";
import type { Manifest } from "../bundle/manifest.ts";
import type { Totals } from "../interfaces.ts";
import type { Part } from "../safetensors.ts";
import type { Batch, Shape, Tensor, Tensors } from "../tensors.ts";

export interface Engine {
  /** Which of a bundle's programs the engine runs. */
  readonly name: "onnx" | "executorch";
  /** The library's name and version. */
  readonly runtime: string;
  load(program: Uint8Array, options?: LoadOptions): Promise<InferenceSession>;
}

export interface LoadOptions {
  /** The most threads to run it on. By default one. */
  readonly threads?: number;
  /** Whether it is one of many stages, and so should keep no memory between its runs. */
  readonly isStage?: boolean;
}

/** What a program gives. Only the totals of `score` may be float64. */
export type Output = Tensor | { readonly dtype: "float64"; readonly shape: Shape; readonly data: Float64Array };

export interface InferenceSession {
  /** Run the program. Inputs and outputs are in the order of its slots, and the caller may keep the outputs. */
  run(inputs: readonly Part[]): Promise<readonly Output[]>;
  /** Free the runtime's own memory, which no garbage collector sees. */
  release(): Promise<void>;
}

/** Gives the next `count` uniform numbers from [0, 1), for a program's `random` inputs. */
export type Draws = (count: number) => Float32Array;

/** What the model made of one batch, before any update. */
export interface StepOutput {
  readonly loss: number;
  /** These are empty where the program gives none. */
  readonly predictions: Tensor;
  /** What an objective gives beside its loss, by name. */
  readonly scalars?: ReadonlyMap<string, number>;
}

/** A batch that has been evaluated. `predictions` and `targets` are as the `post` transforms left them. */
export interface Evaluated extends StepOutput {
  readonly rows: number;
  /** The labels as the model got them. */
  readonly labels: Tensors;
  readonly targets: Tensors;
}

/** One task's run of steps. Await each before the next. */
export interface TrainingRun {
  /** Train on up to `max_batch` rows. A batch under `min_batch` is skipped, and gives null. */
  step(batch: Batch): Promise<StepOutput | null>;
  /** How many batches wait for the optimizer's next step. Without gradient accumulation, none ever does. */
  readonly accumulated: number;
  /** Make a step of the batches that wait, if any do. An epoch ends with this. */
  flush(): Promise<void>;
  /** Return each tensor that is not frozen, as it stands now. No batch may be waiting. */
  weights(): Tensors;
}

/** A model as a task's components may use it. */
export interface Model {
  readonly bundle: Bundle;
  readonly manifest: Manifest;
  /** The name and version of the library that runs the programs. */
  readonly runtime: string;
  /** Begin a run of steps from `weights`, which are left untouched, with fresh optimizer state. */
  train(weights: Tensors, lr: number, draws: Draws): TrainingRun;
  /** Run the model on a batch of up to `manifest.evaluate.max_batch` rows. */
  evaluate(weights: Tensors, batch: Batch): Promise<StepOutput>;
  /** Return the totals of the loss, each scalar and each built-in metric. The manifest must have a `score`. */
  score(batch: Evaluated): Promise<Totals>;
}
