/**
 * A job's signed inference graph: the bytes of its ONNX model, with holes where the weights go.
 *
 * The file is a title line, a line of JSON, the signature of those two lines, and then the *template*, which is the
 * model without the holes' bytes. Every length in the model is part of the template, so whoever supplies the weights
 * chooses values and nothing else.
 */

import { hexToBytes } from "@noble/hashes/utils.js";
import { strFromU8 } from "fflate";
import * as z from "zod/mini";
import { Encodings } from "../columns.ts";
import { BundleError } from "../errors.ts";
import { parseJson, sha256 } from "../files.ts";
import { decode, decodeParts } from "../safetensors.ts";
import { names, nonNegativeInt } from "../specs.ts";
import { bytesOf, sameShape, type Tensor, type Tensors } from "../tensors.ts";
import { parseSigned } from "./archive.ts";
import { Slot, shapeFor } from "./manifest.ts";
import { accepts, isSigned, type Signers } from "./signers.ts";

const FORMAT_VERSION = 1;
/** How the signed text begins. No manifest or succession begins so, and thus no signature passes for another kind. */
const TITLE = "edge-sdk inference graph\n";
const MAX_HEADER_BYTES = 16 * 2 ** 20;
/** An ONNX file is one protocol buffer, which ends at 2 GiB. */
export const MAX_MODEL_BYTES = 2 ** 31 - 1;
const SIGNATURE_BYTES = 64;
const LINE_FEED = 0x0a;

/** The one field that a header of any format has. */
const Signed = z.looseObject({ signer: z.string().check(z.regex(/^[0-9a-f]{64}$/)) });

const GraphHeader = z.strictObject({
  format_version: z.literal(FORMAT_VERSION),
  name: z.string(),
  /** The hash of the manifest of the bundle that the graph was made for. */
  bundle: z.string(),
  /** The hash of that bundle's `frozen.safetensors`. */
  frozen: z.string(),
  inputs: z.array(Slot),
  output: Slot,
  further_outputs: z.optional(z.array(Slot)),
  classes: z.nullable(names),
  /** How raw records become the inputs, if the job has `data.columns`. */
  encodings: z.optional(Encodings),
  /** Every tensor of a version. One that no prediction reads has no hole. */
  weights: z.array(Slot),
  /** The places in the template before which tensors' bytes go. */
  holes: z.array(z.strictObject({ offset: nonNegativeInt, file: z.enum(["weights", "frozen"]), name: z.string() })),
  /** The bytes in the model, once its holes are filled. */
  size: nonNegativeInt.check(z.lte(MAX_MODEL_BYTES)),
  signer: z.string(),
  /** The hash of the template. */
  template: z.string(),
});
type GraphHeader = z.infer<typeof GraphHeader>;

/** A verified inference graph, which makes a stand-alone ONNX model of any version of its job's weights. */
export interface InferenceGraph
  extends Readonly<Pick<GraphHeader, "name" | "inputs" | "output" | "classes" | "encodings" | "size">> {
  readonly frozenSha256: string;
  /** Return the model, given the safetensors files of a version and of the frozen tensors, or throw a `BundleError`. */
  model(weights: Uint8Array, frozen: Uint8Array): Promise<Uint8Array<ArrayBuffer>>;
}

/** Open and verify an inference graph. A key inside one proves nothing, so `signers` are those to expect. */
export async function openInferenceGraph(bytes: Uint8Array, signers: Signers): Promise<InferenceGraph> {
  const end = bytes.subarray(0, MAX_HEADER_BYTES).indexOf(LINE_FEED, TITLE.length) + 1;
  if (!end || strFromU8(bytes.subarray(0, TITLE.length), true) !== TITLE) {
    throw damaged(`it does not begin with a header of at most ${MAX_HEADER_BYTES / 2 ** 20} MiB`);
  }
  const header = await verifiedHeader(bytes.subarray(0, end), bytes.subarray(end, end + SIGNATURE_BYTES), signers);
  const template = bytes.subarray(end + SIGNATURE_BYTES);
  if ((await sha256(template)) !== header.template) throw damaged("its template does not match its hash");
  if (header.holes.some(({ offset }, at) => offset > (header.holes[at + 1]?.offset ?? template.length))) {
    throw damaged("its holes are not in order within its template");
  }

  async function model(weights: Uint8Array, frozen: Uint8Array) {
    if ((await sha256(frozen)) !== header.frozen) throw refused("frozen tensors", "it does not match the signed hash");
    const files = {
      weights: decoded("weights", () => decode(weights).tensors),
      frozen: decoded("frozen tensors", () => decodeParts(frozen).parts),
    };
    checkWeights(files.weights, header.weights);
    const parts = header.holes.flatMap(({ offset, file, name }, at) => {
      const tensor = files[file].get(name);
      if (!tensor) throw damaged(`it has a hole for the unknown tensor ${quoted(name)}`);
      return [template.subarray(header.holes[at - 1]?.offset, offset), bytesOf(tensor)];
    });
    return joined([...parts, template.subarray(header.holes.at(-1)?.offset)], header.size);
  }

  const { name, inputs, output, classes, encodings, size, frozen: frozenSha256 } = header;
  return { name, inputs, output, classes, encodings, size, frozenSha256, model };
}

async function verifiedHeader(text: Uint8Array, signature: Uint8Array, signers: Signers): Promise<GraphHeader> {
  const fields = Signed.safeParse(parseJson(text.subarray(TITLE.length))).data;
  if (!fields || !isSigned(text, signature, hexToBytes(fields.signer))) {
    throw damaged("its signature does not match its header");
  }
  if (!(await accepts(signers, hexToBytes(fields.signer), text))) {
    throw new BundleError(
      `the inference graph was not signed by the expected key, ${signers.current}; get it from its publisher`,
    );
  }
  if (fields.format_version !== FORMAT_VERSION) {
    throw new BundleError(
      `the inference graph has format ${fields.format_version}, and this release reads ${FORMAT_VERSION}; upgrade it`,
    );
  }
  return parseSigned(GraphHeader, fields, "its inference graph");
}

function decoded<T>(what: string, read: () => T): T {
  try {
    return read();
  } catch (cause) {
    throw refused(what, "it is truncated, or is not safetensors of the types that a model takes", cause);
  }
}

function checkWeights(found: Tensors, expected: readonly Slot[]): void {
  for (const slot of expected) {
    const fault = faultIn(found.get(slot.name), slot);
    if (fault) throw refused("weights", `${quoted(slot.name)} ${fault}`);
  }
  if (found.size !== expected.length) throw refused("weights", "it has an unknown tensor");
}

function faultIn(tensor: Tensor | undefined, slot: Slot): string | undefined {
  if (!tensor) return "is missing";
  if (tensor.dtype !== slot.dtype || !sameShape(tensor.shape, shapeFor(slot, 0))) {
    return `is not ${slot.dtype} [${slot.shape}]`;
  }
  if (tensor.dtype === "float32" && !tensor.data.every(Number.isFinite)) return "holds NaN or infinity";
  if (tensor.dtype === "bool" && tensor.data.some((byte) => byte > 1)) return "holds a boolean that is neither 0 nor 1";
  return undefined;
}

function joined(parts: readonly Uint8Array[], size: number): Uint8Array<ArrayBuffer> {
  if (parts.reduce((sum, part) => sum + part.length, 0) !== size) throw damaged("its tensors do not fill its holes");
  const whole = new Uint8Array(size);
  let offset = 0;
  for (const part of parts) {
    whole.set(part, offset);
    offset += part.length;
  }
  return whole;
}

const quoted = (name: string) => JSON.stringify(name.slice(0, 80));

const damaged = (reason: string) =>
  new BundleError(`the inference graph is truncated or altered: ${reason}; fetch a fresh copy`);

const refused = (what: string, fault: string, cause?: unknown) =>
  new BundleError(`the file of ${what} is not for this model: ${fault}; fetch a fresh copy`, { cause });
