/** The errors that an app may catch. The message of each can be shown to a person as it is. */

/** A mistake or a refusal that no immediate retry can mend. Any other exception is a bug. */
export class EdgeError extends Error {
  override name = "EdgeError";
}

/** The bundle has a wrong signature or hash, needs a newer release, or fails its self-test. */
export class BundleError extends EdgeError {
  override name = "BundleError";
}

/** The train config, a metric or the privacy policy cannot be used as it is written. */
export class ConfigError extends EdgeError {
  override name = "ConfigError";
}

/** The examples cannot be read, or do not fit the model. */
export class DataError extends EdgeError {
  override name = "DataError";
}

/** A fault of the surroundings, such as a full disk. The same call may succeed later. */
export class TemporaryError extends EdgeError {
  override name = "TemporaryError";
}

/** A job needs more memory or disk than the device has, in bytes. Its weights have not been downloaded. */
export class ResourceError extends TemporaryError {
  override name = "ResourceError";
  readonly resource: "memory" | "disk";
  readonly needed: number;
  readonly available: number;

  constructor(
    message: string,
    { resource, needed, available }: Pick<ResourceError, "resource" | "needed" | "available">,
  ) {
    super(message);
    this.resource = resource;
    this.needed = needed;
    this.available = available;
  }
}

/** Another tab or process is using the storage. */
export class Busy extends EdgeError {
  override name = "Busy";
}

/** The host has refused a request, and would refuse it again. */
export class Refused extends EdgeError {
  override name = "Refused";
  /** The protocol's name for the cause, such as `bad_token` for a link that has been rotated. */
  readonly code: string;

  constructor(message: string, code: string) {
    super(message);
    this.code = code;
  }
}

/** Make the error for a device that has lost its ledger. Such a device must not start a new one by itself. */
export function ledgerLost(problem: string): EdgeError {
  return new EdgeError(
    `${problem}, and with it the record of the privacy spent, so this device will not train. ` +
      "Restore its storage, or clear it, which starts the budget afresh.",
  );
}

/** Return the most telling message of something thrown. `fetch` hides its reason in the error's `cause`. */
export function reasonOf(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  return error.cause instanceof Error && error.cause.message ? error.cause.message : error.message || error.name;
}
