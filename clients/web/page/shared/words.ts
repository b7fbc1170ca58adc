/** The job and its mishaps, in words for a phone's owner. */

import type { Departure, DeviceEvent, JobInfo, Summary } from "../../src/client/status.ts";
import { BundleError, EdgeError, Refused } from "../../src/errors.ts";

const ENDINGS: Record<Summary["stopped"], string> = {
  finished: "The job has finished. Thank you.",
  retired: "This phone has spent its privacy budget, and sends nothing more. Thank you.",
  aborted: "Paused. Press Start to carry on.",
};

const LOST_ID =
  "This phone has spent its privacy budget for this job. It trained here before, and the browser has since lost the " +
  "id by which the host counts its turns.";

export function ending({ stopped, jobFailed, hasLostId }: Summary): string {
  if (stopped === "finished" && jobFailed) return "The job has failed, and has stopped. Whoever runs it can see why.";
  return stopped === "retired" && hasLostId ? LOST_ID : ENDINGS[stopped];
}

export function departure({ isHeard, keepsId }: Departure, hadEnded: boolean, isPopulation: boolean): string {
  const kept = `its count of the privacy spent${keepsId ? ", and its id, so that it cannot come back as a new phone" : ""}`;
  const unheard = isHeard || hadEnded ? "" : " The host could not be told.";
  return `This phone has left the ${isPopulation ? "population" : "job"}.${unheard} The browser keeps only ${kept}.`;
}

type FailureEvent = Extract<DeviceEvent, { type: "dropped" | "untrained" }>;

const HUGE =
  "its numbers grew out of range. Look in your examples for a huge value, or for a column such as a timestamp. " +
  "If there is none, tell whoever runs the job.";

const CAUSES: Partial<Record<FailureEvent["cause"], string>> = {
  diverged: HUGE,
  too_few_examples: "there are too few examples. Add some.",
  no_labels: "none of the examples has a label to learn from.",
  no_gradient: "the model learnt nothing from these examples. Tell whoever runs the job.",
  out_of_memory: "this phone ran out of memory. Close other tabs, or use fewer examples.",
  late: "its round had closed before this phone was done. Keep this page in front.",
};

export function failure({ type, cause, reason }: FailureEvent): string {
  const isHuge = cause === "refused" && /NaN or infinity|norm past/.test(reason);
  const why = isHuge ? HUGE : (CAUSES[cause] ?? `something went wrong. Tell whoever runs the job.\nDetails: ${reason}`);
  const cost = type === "untrained" ? "\nEach such task still spends privacy budget." : "";
  return `The last task did not count, since ${why}${cost}`;
}

/** Write a number with its thousands grouped. */
export const grouped = (n: number): string => n.toLocaleString("en");

export const count = (n: number, noun: string): string => `${grouped(n)} ${noun}${n === 1 ? "" : "s"}`;

export const figure = (n: number): string => n.toLocaleString("en", { maximumSignificantDigits: 3 });

const MAX_LISTED = 12;

/** Join items as "a, b and c", cut short where there are many. */
export function some(items: readonly string[], joint: "and" | "or" = "and"): string {
  const rest = items.length - MAX_LISTED;
  const shown = rest > 1 ? [...items.slice(0, MAX_LISTED), `${grouped(rest)} more`] : items;
  return new Intl.ListFormat("en-GB", { type: joint === "and" ? "conjunction" : "disjunction" }).format(shown);
}

export function sent({ privacy, sends }: JobInfo): string[] {
  return [
    sends.counted.length > 0
      ? `Counts of your values of ${some(sends.counted)}, which can spell those values out${treatment(privacy)}`
      : `Updates: how training here changed the model${treatment(privacy)}`,
    sends.scores.length > 0 && `In each update, the model's scores on your examples: ${some(sends.scores)}`,
    sends.tables.length > 0 &&
      `In each update, which items or words your examples hold, as the rows that they use in: ${some(sends.tables)}`,
    sends.buffers.length > 0 &&
      `In each update, figures that the model gathers from your examples: ${some(sends.buffers)}`,
    sends.exampleCount && "How many examples you have",
    sends.stats.length > 0 && `Figures about the training, with no noise: ${some(sends.stats)}`,
    sends.noisedStats.length > 0 && `Figures about the training, with noise added: ${some(sends.noisedStats)}`,
    sends.metrics && "The model's score on your examples, if asked",
    sends.totals.length > 0 && `The sums behind these scores, with no noise: ${some(sends.totals)}`,
    sends.classCounts && "How many of the scored examples are of each class",
    sends.failureCause && "The kind of fault, if training fails",
    "A random id, this phone's network address and its count of privacy spent, from when this page opens",
  ].filter((line) => line !== false);
}

function treatment(privacy: JobInfo["privacy"]): string {
  if (!privacy) return "";
  return privacy.mode === "local" ? ", with noise added" : ", limited in size, with no noise";
}

/** Write an (ε, δ) guarantee so that no line breaks inside it. */
export const guarantee = (epsilon: number, delta: number): string =>
  `ε = ${figure(epsilon)} at δ = ${delta.toExponential()}`.replaceAll(" = ", "\u00a0=\u00a0");

const TRUSTS_NOBODY = "This phone adds the noise, which limits what anyone, even the host, can learn from the updates.";
const TRUSTS_THE_HOST =
  "You are trusting the host. It sees your updates as they are, and promises to add noise that limits what others " +
  "can learn from the model. This phone cannot check that.";

const ONE_BROWSER = "What you spend in another browser, in a private window or at another address is not counted.";

export function protection({ privacy }: JobInfo): string {
  if (!privacy) return "This job adds no noise, so a host that studies an update could learn about your examples.";
  const { mode, releases, epsilon, delta } = privacy;
  const most = releases < Infinity ? `at most ${count(releases, "update")}` : "any number of updates";
  const limit = mode === "local" ? `${TRUSTS_NOBODY} It sends ${most}` : `${TRUSTS_THE_HOST} The host uses ${most}`;
  if (epsilon === Infinity) return `${limit}, and sets no budget: the longer the job runs, the less private it is.`;
  return `${limit}, for a budget of ${guarantee(epsilon, delta)}. A smaller ε is more private. ${ONE_BROWSER}`;
}

export const SIGN_IN =
  "This population takes only people who are signed in to its own app, so a browser cannot join from this page. " +
  "Open that app instead.";

/** Plainer words for the refusals whose own messages are meant for a programmer. */
const REFUSALS: ReadonlyMap<string, string> = new Map([
  ["bad_token", "This link is no longer valid. Ask for the current link, or scan the new code."],
  ["unknown_job", "The host has no job at this link. Ask for the current link, or scan the new code."],
  ["unknown_population", "The host has no population at this link. Ask for the current link, or scan the new code."],
  ["bad_sign_in", SIGN_IN],
  ["revoked", "The host has removed this phone from the job."],
]);

export const LOST = "The connection to the host was lost. Check the network, and try again.";

const UNFIT = "The model did not pass this phone's checks. Try another browser, or tell whoever runs the job.";

/** The features that a browser lacks, by the word with which the host's refusal names each. */
const UNSUPPORTED = { dp_sgd: "DP-SGD", secure_aggregation: "secure aggregation" };

function declined({ code, message }: Refused): string | undefined {
  const [, name] = Object.entries(UNSUPPORTED).find(([key]) => message.includes(key)) ?? [];
  if (code !== "incapable" || !name) return undefined;
  return `This job protects your examples with ${name}, which this page cannot do. Join from a computer, with edge-device.`;
}

export function explain(error: unknown): string {
  if (!(error instanceof EdgeError)) return `Something went wrong (${error}). Reload the page to try again.`;
  if (error instanceof BundleError) return `${UNFIT}\nDetails: ${error.message}`;
  return (error instanceof Refused && (REFUSALS.get(error.code) ?? declined(error))) || error.message;
}
