import { strToU8, unzipSync, zipSync } from "fflate";
import { afterEach, expect, test, vi } from "vitest";
import { type Bundle, openBundle } from "../../src/bundle/archive.ts";
import { BundleError } from "../../src/errors.ts";
import { golden, jsonIn, resigned, type Signed, toJson } from "../support/bundles.ts";

const files = unzipSync(golden.bytes);
const manifest = jsonIn(files, "manifest.json");
const { "train.pte": _, ...fewer } = files;

const open = ({ bytes, signer }: Signed) => openBundle(bytes, signer);

afterEach(() => vi.unstubAllGlobals());

test.each([true, false])("a released bundle opens (WebCrypto: %s)", async (hasWebCrypto) => {
  if (!hasWebCrypto) vi.stubGlobal("crypto", undefined);
  const bundle = await open(golden);
  expect(bundle.manifest).toMatchObject({
    train: { stages: [{ files: manifest.train.files }] },
    files: manifest.files,
  });
  expect(bundle.manifest.plan.out_filters).toEqual(["dp"]);
  expect([...bundle.frozen.keys()].sort()).toEqual(["0.bias", "0.weight"]);
  expect(bundle.startingWeights.get("4.weight")?.shape).toEqual([2, 4]);
});

test.each([
  ["altered weights", zipSync({ ...files, "weights.safetensors": strToU8("x") }), "does not match its hash"],
  ["an altered manifest", zipSync({ ...files, "manifest.json": toJson({ ...manifest, lr: 9 }) }), "its signature"],
  ["an altered train config", zipSync({ ...files, "train_config.json": toJson({}) }), "does not match its hash"],
  ["a short signature", zipSync({ ...files, "manifest.sig": new Uint8Array(3) }), "its signature"],
  ["one file more", zipSync({ ...files, extra: strToU8("x") }), "differ from its manifest in extra"],
  ["one file fewer", zipSync(fewer), "it has no train.pte"],
  ["a path for a name", zipSync({ ...files, "../x": strToU8("x") }), "unsafe name"],
  ["too many files", zipSync(Object.fromEntries(Array.from({ length: 1025 }, (_, n) => [n, toJson(n)]))), "1024 files"],
  ["its end cut off", golden.bytes.subarray(0, 9000), "not a whole bundle"],
  ["nothing in it", new Uint8Array(), "not a whole bundle"],
])("a bundle with %s is refused", async (_, bytes, reason) => {
  await expect(open({ ...golden, bytes })).rejects.toThrow(reason);
});

test("another engine's programs are verified, but not kept", async () => {
  const bundle = await openBundle(golden.bytes, golden.signer, { engine: "onnx" });
  expect(bundle.read("train.onnx")).toEqual(files["train.onnx"]);
  expect(() => bundle.read("train.pte")).toThrow("it has no train.pte");
  const altered = zipSync({ ...files, "train.pte": strToU8("x") });
  await expect(openBundle(altered, golden.signer, { engine: "onnx" })).rejects.toThrow(
    "train.pte does not match its hash",
  );
});

test("a size past the limit is refused before anything is unpacked", async () => {
  const bytes = Buffer.from(golden.bytes);
  const manifestEntry = bytes.readUInt32LE(bytes.length - 14);
  bytes.writeUInt16LE(0, manifestEntry + 10); // Stored, since fflate itself refuses a size that deflate cannot reach.
  bytes.writeUInt32LE(17 << 20, manifestEntry + 24);
  await expect(open({ ...golden, bytes })).rejects.toThrow("limit of 16 MiB");
});

test("a flipped bit is refused, unless it changes nothing that is read", async () => {
  const contentOf = (bundle: Bundle) => [bundle.manifest, ...Object.keys(manifest.files).map(bundle.read)];
  const whole = contentOf(await open(golden));
  for (let at = 0; at < golden.bytes.length; at += 997) {
    const bytes = golden.bytes.map((byte, position) => (position === at ? byte ^ 1 : byte));
    await open({ ...golden, bytes }).then(
      (bundle) => expect(contentOf(bundle)).toEqual(whole),
      (error) => expect(error).toBeInstanceOf(BundleError),
    );
  }
});

test("a whole bundle from another key is refused", async () => {
  const other = resigned();
  await expect(open(other)).resolves.toMatchObject({ manifest: { name: "golden" } });
  await expect(open({ ...other, signer: golden.signer })).rejects.toThrow("not signed by the expected key");
});

test.each([
  [{ format_version: 3 }, "has format 3, and this release reads 2"],
  [{ label: { ...manifest.label, smoothing: 0.1 } }, /newer release: in manifest.json, labels\.\w+\.smoothing/],
  [
    { train: { ...manifest.train, inputs: [{ ...manifest.train.inputs[0], role: "anchor" }] } },
    "stages[0].inputs[0].role",
  ],
])("what a later release added is named, never ignored (%#)", async (fields, reason) => {
  await expect(open(resigned({}, fields))).rejects.toThrow(reason);
});
