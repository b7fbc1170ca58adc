/** The join page, whose examples come from a file that the visitor chooses. */

import type { Manifest } from "../../src/bundle/manifest.ts";
import { columnsIn } from "../../src/columns.ts";
import type { DataFile } from "../../src/data/examples.ts";
import { checkSize, inputWithoutColumns } from "../../src/data/records.ts";
import { EdgeError } from "../../src/errors.ts";
import { type Feature, type Label, madeFrom } from "../../src/specs.ts";
import { element, onPress, say } from "../shared/dom.ts";
import { Phone } from "../shared/phone.ts";
import { count, some } from "../shared/words.ts";

// A page cannot open the file again after a reload, so the browser keeps a copy.
const NAME = "v1/name";
const BYTES = "v1/bytes";

/** The size of value to warn of, such as a timestamp. Unscaled, it makes an update that the host cannot use. */
const LARGE = 1e8;

const input = element("file", HTMLInputElement);

const phone = new Phone({
  stays: "Your file, and every example in it",
  prompt: "Choose a file of examples, then press Start.",

  async onJoined({ manifest }) {
    describe(manifest);
    await restore();
  },

  onStart: () => element("tally").scrollIntoView({ block: "nearest" }),

  async onEnded() {
    element("examples").hidden = true;
    await keep(null);
  },
});

input.onchange = () => phone.enqueue(choose);
onPress(element("remove"), () => phone.enqueue(remove));
phone.open();

/** Replace the examples with the chosen file, which pauses training. A refused file leaves no examples at all. */
async function choose(): Promise<void> {
  const chosen = input.files?.[0];
  if (!chosen) return;
  input.value = ""; // Otherwise choosing the same file again, once mended, would go unnoticed.
  await remove();
  const file = await read(chosen);
  const examples = await phone.setExamples({ file });
  await keep(file).finally(() => showHeld(file, examples));
}

async function restore(): Promise<void> {
  const [name, bytes] = await Promise.all([phone.storage.get(NAME), phone.storage.get(BYTES)]);
  if (!name || !bytes) return remove(); // An unsent update may have outlived its file.
  const file = { name: new TextDecoder().decode(name), bytes };
  const examples = await phone.setExamples({ file }).catch(async (error) => {
    await remove(); // The job has changed, so the page will never use this copy.
    throw error;
  });
  await showHeld(file, examples);
}

async function remove(): Promise<void> {
  await phone.forget();
  await keep(null); // This comes before the file is shown as gone, or a reload could bring it back.
  element("holding").hidden = true;
  say("large", "");
  await phone.setExamples(null);
}

async function read(file: File): Promise<DataFile> {
  checkSize(file.name, file.size);
  try {
    return { name: file.name, bytes: new Uint8Array(await file.arrayBuffer()) };
  } catch (cause) {
    throw new EdgeError(`${file.name} could not be read. Save it on this phone, and choose it again.`, { cause });
  }
}

function keep(file: DataFile | null): Promise<void> {
  const name = file && new TextEncoder().encode(file.name);
  return phone.storage.write(new Map(Object.entries({ [NAME]: name, [BYTES]: file?.bytes ?? null })));
}

async function showHeld({ name }: DataFile, examples: number): Promise<void> {
  const large = await phone.worker.findLarge(LARGE);
  const advice = "Unless the model expects values so large, this phone's training will fail or be left out.";
  say("large", large ? `"${large.name}" holds ${large.value.toExponential(1)}. ${advice}` : "");
  say("held", `${name}: ${count(examples, "example")}`);
  element("holding").hidden = false;
}

/** Say how an npz holds an array. Sequences must not be padded there, or their padding would pass for real steps. */
function layoutOf(name: string, { shape, pad }: Feature | Label): string {
  if (pad === undefined) return ["rows", ...shape].join(" × ");
  const [longest, ...step] = shape;
  return `${["steps", ...step].join(" × ")}, end to end, with each example's length of up to ${longest} in ${name}.lengths`;
}

function describe({ features, labels }: Manifest): void {
  const entries = Object.entries(features).filter(([, feature]) => !madeFrom(feature));
  const columns = entries.flatMap(([name, { columns, encoding }]) =>
    encoding ? columnsIn(encoding) : (columns ?? [name]),
  );
  const arrays = entries.map(([name, feature]) => `${name} (${layoutOf(name, feature)})`);
  const wanted = inputWithoutColumns(features)
    ? `An npz with ${some(arrays)}`
    : `A CSV file with ${some(columns)} as columns, or an npz`;
  const answers = Object.entries(labels).map(([name, label]) => {
    const place = label.pad === undefined ? some(label.columns ?? [name]) : `${name} (${layoutOf(name, label)})`;
    return `, and the label in ${place}${label.classes ? `: ${some(label.classes, "or")}` : ""}`;
  });
  say("wanted", `${wanted}${answers.join("")}.`);
}
