// @ts-check
// A whole device on Node:  node train.mjs LINK_FILE DATA_FILE STATE_FOLDER

import { readFile } from "node:fs/promises";
import { Device, EdgeError, onnxEngine, TemporaryError } from "@edge-sdk/device";
import { fileExamples, folderStorage, pinnedFetch } from "@edge-sdk/device/node";
import * as ort from "onnxruntime-web";

const [given, file, folder] = process.argv.slice(2);
if (!given || !file || !folder) fail("Usage: node train.mjs LINK_FILE DATA_FILE STATE_FOLDER");

// The link itself will do too, but a command line shows it to every user of the machine.
const link = given.includes("://")
  ? given
  : await readFile(given, "utf8").catch((error) => fail(`Cannot read the link's file (${error.code}).`));

const stop = new AbortController();
process.once("SIGINT", () => stop.abort()); // On a population's link, nothing else ends the run.
for (const log of [process.stdout, process.stderr]) log.on("error", () => {}); // Training goes on without a log.

try {
  const device = new Device({
    link,
    data: fileExamples(file),
    storage: folderStorage(folder),
    engine: onnxEngine(ort),
    pinnedFetch,
    onEvent(event) {
      if (event.type === "acknowledged") console.error(`The host has the update for version ${event.version}`);
      if (event.type === "skipped") console.error(`Job ${event.id} is skipped: ${event.reason}`);
      if (event.type === "offline" || event.type === "dropped") console.error(event);
    },
  });
  console.log(JSON.stringify(await device.run(stop.signal)));
} catch (error) {
  if (error instanceof EdgeError) fail(error.message, error instanceof TemporaryError ? 75 : 2);
  throw error;
}

/** @param {string} message @returns {never} */
function fail(message, status = 2) {
  console.error(message);
  process.exit(status);
}
