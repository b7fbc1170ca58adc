/** All that is public, with `./browser` and `./node`. */

export type { Attributes } from "./bundle/eligibility.ts";
export type { Manifest } from "./bundle/manifest.ts";
export type { Backup } from "./client/backup.ts";
export { Device, type DeviceOptions } from "./client/device.ts";
export type { PromotedModel } from "./client/promotions.ts";
export type { Storage } from "./client/state.ts";
export type {
  Departure,
  DeviceEvent,
  JobInfo,
  PopulationInfo,
  PopulationJob,
  Progress,
  SkippedJob,
  Step,
  Summary,
} from "./client/status.ts";
export type { Fetch } from "./client/transport.ts";
export type { Encodings } from "./columns.ts";
export { fitExamples, readExamples } from "./data/examples.ts";
export type { Example } from "./data/packing.ts";
export { type ExampleLimits, type ExampleStorage, ExampleStore } from "./data/store.ts";
export { encodeRecords, fitRecords } from "./data/stored.ts";
export type { Engine, InferenceSession as Session } from "./engines/interface.ts";
export { onnxEngine } from "./engines/onnx.ts";
export {
  BundleError,
  Busy,
  ConfigError,
  DataError,
  EdgeError,
  Refused,
  ResourceError,
  TemporaryError,
} from "./errors.ts";
export type { Context, EventHandler, Executor, Filter, Metric, Payload, Transform } from "./interfaces.ts";
export { DPFilter } from "./privacy/local.ts";
export type { PrivacyPolicy } from "./privacy/policy.ts";
export type { Batch, Tensor, Tensors } from "./tensors.ts";
