/** What this client can do beyond building components. A host turns it away from a job that needs anything else. */

import { OLD_SPELLING } from "../bundle/migration.ts";
import { DOWNLOADS, UPLOADS } from "../compression.ts";
import { MODES } from "../privacy/guarantee.ts";

export const ABILITIES: readonly string[] = [
  ...MODES.map((mode) => `Privacy.${mode}`),
  ...UPLOADS.map((encoding) => `Upload.${encoding}`),
  ...DOWNLOADS.map((encoding) => `Download.${encoding}`),
  "Evaluation.holdout",
  "Evaluation.by_content",
  "Evaluation.by_time",
  "Data.columns",
  "Evaluation.private",
  "Job.eligibility",
  "Model.local",
  OLD_SPELLING,
];
