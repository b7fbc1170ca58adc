/** A bundle's programs as a model that trains. This is the only code that knows how their slots are filled. */

import type { Bundle } from "../bundle/archive.ts";
import {
  ANY_SIZE,
  type InputSlot,
  inputsOf,
  isNarrow,
  keyOf,
  type Lengths,
  type Manifest,
  type Program,
  programsOf,
  type Slot,
  type Stage,
  shapeFor,
} from "../bundle/manifest.ts";
import { BundleError, ConfigError, DataError } from "../errors.ts";
import type { Totals } from "../interfaces.ts";
import { stream } from "../randomness.ts";
import type { Part } from "../safetensors.ts";
import {
  type Batch,
  EMPTY,
  labelsOf,
  mapTensors,
  numbersOf,
  rowsOf,
  sizeOf,
  type Tensor,
  type Tensors,
  tensorOf,
} from "../tensors.ts";
import type {
  Draws,
  Engine,
  Evaluated,
  InferenceSession,
  LoadOptions,
  Model,
  StepOutput,
  TrainingRun,
} from "./interface.ts";
import { TouchedRows } from "./tables.ts";

/** Values by their slots' keys. */
type Table = Map<string, Tensor>;

/** What lasts from step to step: the weights and the optimizer's state, and the embeddings that they hold by row. */
interface Carried {
  readonly values: Table;
  readonly touched: ReadonlyMap<string, TouchedRows>;
}

/** Gives the value of an input that no stage has given or read yet. */
type Source = (slot: Slot, lengths?: Lengths) => Tensor | undefined;

/** A stage's session, the keys of its slots, and those of the activations that no later stage reads. */
interface WiredStage {
  readonly session: InferenceSession;
  readonly reads: readonly string[];
  readonly writes: readonly string[];
  readonly spent: readonly string[];
}

export class CompiledModel implements Model {
  readonly bundle: Bundle;
  readonly manifest: Manifest;
  readonly runtime: string;
  /** The sessions by file, since stages that do the same work share one. */
  readonly #sessions = new Map<string, InferenceSession>();
  readonly #stages = new Map<Stage, WiredStage>();

  static async load(bundle: Bundle, engine: Engine, threads = bundle.manifest.device?.threads): Promise<CompiledModel> {
    const model = new CompiledModel(bundle, engine.runtime);
    try {
      for (const { stages } of programsOf(bundle.manifest)) {
        const lastUses = new Map(stages.flatMap((stage) => activationsOf(stage).map((key) => [key, stage])));
        const isStage = stages.some(({ outputs }) =>
          outputs.some(({ role, table }) => role === "activation" && !table),
        );
        for (const stage of stages) {
          const file = fileOf(stage, engine);
          const session = model.#sessions.get(file) ?? (await load(bundle, file, engine, { threads, isStage }));
          model.#sessions.set(file, session);
          const [reads, writes] = [stage.inputs.map(keyOf), stage.outputs.map(keyOf)];
          const spent = activationsOf(stage).filter((key) => lastUses.get(key) === stage);
          model.#stages.set(stage, { session, reads, writes, spent });
        }
      }
    } catch (error) {
      await model.release();
      throw error;
    }
    return model;
  }

  private constructor(bundle: Bundle, runtime: string) {
    this.bundle = bundle;
    this.manifest = bundle.manifest;
    this.runtime = runtime;
  }

  train(weights: Tensors, lr: number, draws: Draws): TrainingRun {
    const [program, carried] = [this.manifest.train, startOf(this.manifest.train, weights)];
    const { stages, accumulation_steps: batchesInStep = 1 } = program;
    const cut = batchesInStep > 1 ? stages.length - 1 : stages.length;
    const perBatch = { ...program, stages: stages.slice(0, cut) };
    const optimizer = { ...program, stages: stages.slice(cut), lengths: undefined };
    const run = {
      accumulated: 0,
      step: async (batch: Batch) => {
        if (rowsOf(batch) < program.min_batch) return null;
        const outcome = await this.#step(perBatch, weights, lr, batch, draws, carried);
        if (++run.accumulated === batchesInStep) await run.flush();
        return outcome;
      },
      flush: async () => {
        if (run.accumulated) await this.#call(optimizer, 1, (slot) => this.#atStart(slot, weights, lr), carried);
        run.accumulated = 0;
      },
      weights: () => {
        if (run.accumulated) throw new ConfigError("batches wait for a step; await flush() at the end of each epoch");
        return mapTensors(weights, (start, name) => {
          const now =
            carried.touched.get(name)?.whole() ?? carried.values.get(keyOf({ role: "weight", name })) ?? start;
          return start.dtype === "bool" ? tensorOf("bool", now.shape, numbersOf(now)) : now;
        });
      },
    };
    return run;
  }

  evaluate(weights: Tensors, batch: Batch): Promise<StepOutput> {
    return this.#step(this.manifest.evaluate, weights, 0, batch, stream(0));
  }

  async score({ rows, loss, scalars, labels, predictions, targets }: Evaluated): Promise<Totals> {
    if (!this.manifest.score) throw new BundleError("the bundle has no score program; set evaluation.devices");
    const { totals } = await this.#call(this.manifest.score, rows, ({ role, name }) => {
      if (role === "rows") return tensorOf("float32", [], [rows]);
      if (role === "loss") return tensorOf("float32", [], [name === "loss" ? loss : Number(scalars?.get(name))]);
      return role === "prediction" ? predictions : (role === "target" ? targets : labels).get(name);
    });
    return totals;
  }

  /** Free the engine's memory. The model cannot be used afterwards. */
  async release(): Promise<void> {
    for (const session of this.#sessions.values()) await session.release();
  }

  /** Return the value with which a task starts a slot that does not depend on the batch. */
  #atStart(slot: Slot, weights: Tensors, lr: number): Tensor | undefined {
    const { role, name } = slot;
    const { local, frozen } = this.bundle;
    if (role === "weight") return weights.get(name) ?? local.get(name) ?? (frozen.get(name) as Tensor | undefined);
    if (role === "hyperparameter") return name === "lr" ? tensorOf("float32", [], [lr]) : undefined;
    if (role !== "state") return undefined;
    const shape = shapeFor(slot, 0);
    return tensorOf(slot.dtype, shape, new Float32Array(sizeOf(shape)).fill(slot.initial));
  }

  async #step(program: Program, weights: Tensors, lr: number, batch: Batch, draws: Draws, carried?: Carried) {
    const [rows, labels] = [rowsOf(batch), labelsOf(batch, this.manifest)];
    const source: Source = (slot, lengths) => {
      const [{ name }, shape] = [slot, shapeFor(slot, rows, lengths)];
      switch (slot.role) {
        case "feature":
          return batch.features.get(name);
        case "label":
          return labels.get(name);
        case "random":
          return { dtype: "float32", shape, data: draws(sizeOf(shape)) };
        default:
          return this.#atStart(slot, weights, lr);
      }
    };
    const { values } = await this.#call(program, rows, source, carried);
    const means = [...values].filter(([key]) => key.startsWith(MEAN));
    const predictions = values.get("prediction.prediction") ?? EMPTY;
    return outputOf(new Map(means.map(([key, mean]) => [key.slice(MEAN.length), mean])), predictions);
  }

  /** Run a program's stages in turn. Weights and state stay in `carried`, and other values last for this call. */
  async #call(
    program: Program,
    rows: number,
    source: Source,
    carried: Carried = { values: new Map(), touched: new Map() },
  ) {
    if (rows < 1 || rows > program.max_batch) {
      throw new DataError(`a batch has ${rows} rows, but the program takes 1 to ${program.max_batch}`);
    }
    const lengths = lengthsIn(program, source);
    const [values, totals] = [new Map() as Table, new Map<string, Float64Array>()];
    const tableFor = ({ role }: Slot) => (role === "weight" || role === "state" ? carried.values : values);
    const read = (slot: InputSlot, key: string): Part => {
      if (isNarrow(slot)) return this.bundle.frozen.get(slot.name) ?? lacksPart(slot);
      const table = tableFor(slot);
      const value = table.get(key) ?? fitted(source(slot, lengths), slot, rows, lengths);
      table.set(key, value);
      return value;
    };
    for (const stage of program.stages) {
      const { session, reads, writes, spent } = this.#stages.get(stage) as WiredStage;
      const outputs = await session.run(stage.inputs.map((slot, at) => read(slot, reads[at] as string)));
      for (const [at, slot] of stage.outputs.entries()) {
        const output = outputs[at];
        if (output?.dtype !== slot.dtype) {
          throw new BundleError(`the program gave no ${slot.dtype} ${slot.role} ${JSON.stringify(slot.name)}`);
        }
        const touched = slot.role === "activation" && slot.table && carried.touched.get(slot.table);
        if (slot.role === "total") totals.set(slot.name, Float64Array.from<number | bigint>(output.data, Number));
        else
          tableFor(slot).set(writes[at] as string, touched ? touched.placesOf(output as Tensor) : (output as Tensor));
      }
      for (const key of spent) values.delete(key);
    }
    return { values, totals };
  }
}

function startOf(program: Program, weights: Tensors): Carried {
  const [values, touched] = [new Map() as Table, new Map<string, TouchedRows>()];
  const slots = inputsOf(program).filter(({ role, table }) => table && role !== "activation");
  for (const [name, table] of weights) {
    const holders = slots.filter((slot) => slot.table === name);
    if (holders.length) touched.set(name, new TouchedRows(name, table, holders as Slot[], values));
  }
  return { values, touched };
}

/** How the key of the loss, and of each scalar, begins. */
const MEAN = "loss.";

/** Make a step's output of its predictions and its slots of the role `loss`, by name. */
export function outputOf(means: Tensors, predictions: Tensor): StepOutput {
  const scalars = new Map(Array.from(means, ([name, { data }]) => [name, Number(data[0])]));
  const loss = scalars.get("loss");
  if (loss === undefined) throw new BundleError("the program gives no loss");
  scalars.delete("loss");
  return { loss, predictions, scalars };
}

const activationsOf = ({ inputs, outputs }: Stage): string[] =>
  [...inputs, ...outputs].filter(({ role }) => role === "activation").map(keyOf);

function lacksPart({ name }: InputSlot): never {
  throw new BundleError(`the bundle's frozen tensors lack ${JSON.stringify(name)}; package it again`);
}

/** Find the size of each free length, from the first input of a batch that has it. */
export function lengthsIn(program: Program, source: Source): Lengths {
  const lengths = new Map<string, number>();
  for (const slot of program.lengths ? inputsOf(program) : []) {
    if (slot.role === "random" || slot.role === "activation") continue;
    for (const [axis, name] of slot.shape.entries()) {
      const limits = typeof name === "string" && !lengths.has(name) && program.lengths?.[name];
      const size = limits ? source(slot)?.shape[axis] : undefined;
      if (!limits || size === undefined) continue;
      if (size < limits.min || size > limits.max) {
        const taken = `the program takes ${limits.min} to ${limits.max}`;
        throw new DataError(`the ${slot.role} ${JSON.stringify(slot.name)} has length ${size}, but ${taken}`);
      }
      lengths.set(name, size);
    }
  }
  return lengths;
}

function fileOf({ files }: Stage, { name }: Engine): string {
  const file = files[name];
  if (!file) throw new BundleError(`the bundle has no program for ${name}; package it with --engines ${name}`);
  return file;
}

async function load(bundle: Bundle, file: string, engine: Engine, options: LoadOptions): Promise<InferenceSession> {
  const content = bundle.read(file);
  try {
    return await engine.load(content, options);
  } catch (cause) {
    const reason = (cause instanceof Error ? cause.message : String(cause)).slice(0, 300);
    throw new BundleError(`${engine.runtime} cannot load the bundle's ${file} (${reason})`, { cause });
  }
}

/** The order of the types. A tensor is converted only upwards, so that no label loses its fraction unseen. */
const RANKS = { bool: 0, int64: 1, float32: 2 };

/** Return `tensor` in the slot's type, or throw a `DataError` if it is missing or does not fit. */
export function fitted(tensor: Tensor | undefined, slot: Slot, rows: number, lengths?: Lengths): Tensor {
  const unfit = (fault: string) => new DataError(`the ${slot.role} ${JSON.stringify(slot.name)} ${fault}`);
  const shape = shapeFor(slot, rows, lengths);
  if (!tensor) throw unfit("is missing");
  const fits = (size: number, axis: number) => shape[axis] === size || shape[axis] === ANY_SIZE;
  if (tensor.shape.length !== shape.length || !tensor.shape.every(fits)) {
    throw unfit(`has shape [${tensor.shape.join(", ")}], not [${shape.join(", ")}]`);
  }
  if (tensor.dtype === slot.dtype) return tensor;
  if (!(RANKS[tensor.dtype] < RANKS[slot.dtype]))
    throw unfit(`is ${tensor.dtype}, but the program takes ${slot.dtype}`);
  return tensorOf(slot.dtype, tensor.shape, numbersOf(tensor));
}
