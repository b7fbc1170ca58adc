/** Training an embedding table on the rows that a task looks up, so that a step costs nothing for the rest. */

import { keyOf, type Slot } from "../bundle/manifest.ts";
import { DataError } from "../errors.ts";
import { numbersOf, sizeOf, type Tensor, tensorOf } from "../tensors.ts";

/** The rows of one table that a task has looked up so far. */
export class TouchedRows {
  /** Each such row's place in the small table that the program trains. */
  readonly #places = new Map<number, number>();
  readonly #name: string;
  readonly #table: Tensor;
  readonly #width: number;
  readonly #holders: readonly Slot[];
  readonly #carried: Map<string, Tensor>;

  /** `holders` are the weight and the optimizer's states that hold those rows, whose values are in `carried`. */
  constructor(name: string, table: Tensor, holders: readonly Slot[], carried: Map<string, Tensor>) {
    this.#name = name;
    this.#table = table;
    this.#width = sizeOf(table.shape.slice(1));
    this.#holders = holders;
    this.#carried = carried;
  }

  /** Return where these rows lie in the small table, after adding those that it lacks. */
  placesOf(indices: Tensor): Tensor {
    const [rows, count] = [numbersOf(indices), this.#table.shape[0] ?? 0];
    const wrong = rows.find((row) => row < 0 || row >= count);
    if (wrong !== undefined) {
      throw new DataError(`an example looks up row ${wrong} of ${JSON.stringify(this.#name)}, which has ${count} rows`);
    }
    const lacking = [...new Set(rows)].filter((row) => !this.#places.has(row));
    for (const row of lacking) this.#places.set(row, this.#places.size);
    if (lacking.length) for (const slot of this.#holders) this.#grow(slot, lacking);
    const places = Array.from(rows, (row) => this.#places.get(row) ?? 0);
    return tensorOf("int64", indices.shape, places);
  }

  /** Return the whole table as it has been trained. */
  whole(): Tensor {
    const data = new Float32Array(numbersOf(this.#table));
    const trained = this.#carried.get(keyOf({ role: "weight", name: this.#name })) ?? this.#table;
    for (const [row, place] of this.#places) data.set(this.#row(trained, place), row * this.#width);
    return { dtype: "float32", shape: this.#table.shape, data };
  }

  #grow(slot: Slot, rows: readonly number[]): void {
    const [old, { size }] = [this.#carried.get(keyOf(slot)), this.#places];
    const data = new Float32Array(size * this.#width).fill(slot.initial);
    if (old) data.set(numbersOf(old));
    for (const [at, row] of slot.role === "weight" ? rows.entries() : []) {
      data.set(this.#row(this.#table, row), (size - rows.length + at) * this.#width);
    }
    this.#carried.set(keyOf(slot), { dtype: "float32", shape: [size, ...this.#table.shape.slice(1)], data });
  }

  #row(tensor: Tensor, row: number) {
    return numbersOf(tensor).subarray(row * this.#width, (row + 1) * this.#width);
  }
}
