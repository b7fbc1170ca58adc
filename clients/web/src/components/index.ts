/** The component types that every device has. */

import { TALLY } from "../bundle/manifest.ts";
import { plannedFilter } from "../privacy/local.ts";
import type { Components } from "./builder.ts";
import { StatsKeeper } from "./stats.ts";
import { Tally } from "./tally.ts";
import { DLTrainer } from "./trainer.ts";
import { crop, flip, normalize, rotate } from "./transforms.ts";

/** An optimizer or a loss is inside the program. An app's own component that refers to one gets a record of it. */
const record: Components[string] = (args, declared) => ({ ...declared, args });

const BUILT_IN: Components = {
  "Trainer.DLTrainer": (args) => new DLTrainer(args),
  "Transform.rotate": rotate,
  "Transform.normalize": normalize,
  "Transform.flip": flip,
  "Transform.crop": crop,
  [TALLY]: (args) => new Tally(args),
  "Filter.DP": plannedFilter,
  "Handler.StatsKeeper": (args) => new StatsKeeper(args),
  "Optimizer.*": record,
  "Loss.*": record,
};

/** Return the built-in types together with an app's own, which replace any of the same name. */
export const registry = (components?: Components): Components => ({ ...BUILT_IN, ...components });
