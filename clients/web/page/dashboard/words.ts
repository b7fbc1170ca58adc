/** The host's facts, in words for its operator. */

import { count, figure, grouped } from "../shared/words.ts";
import { type Floor, isJob, type Job, type Owner, type Population } from "./admin.ts";

/** The settings that can change in mid-run. */
export const SETTINGS = [
  { key: "rounds", label: "Rounds", isWhole: true },
  { key: "devices_per_round", label: "Devices per round", isWhole: true },
  { key: "round_timeout", label: "Round timeout, in seconds", isWhole: false },
  { key: "lr", label: "Learning rate", isWhole: false },
] as const;

export const STATES: Record<Job["state"] | "waiting" | "failing", string> = {
  running: "Running",
  waiting: "Waiting",
  failing: "Failing",
  paused: "Paused",
  finished: "Finished",
  cancelled: "Cancelled",
  privacy_budget: "Budget spent",
  failed: "Failed",
};

export const stateOf = (job: Job): keyof typeof STATES => job.hindrance?.kind ?? job.state;

/** Name a job or a population beyond doubt. Jobs' names may repeat. */
export const titleOf = (owner: Owner): string =>
  isJob(owner) ? `Job “${owner.name}”, ${owner.id}` : `Population “${owner.name}”`;

const DATES = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short" });

export const date = (seconds: number): string => DATES.format(1000 * seconds);

export const percent = (share: number): string => `${figure(100 * share)}%`;

export function members({ devices }: Population): string {
  const gone = (["left", "revoked"] as const).map((kind) => devices[kind] && `${grouped(devices[kind])} ${kind}`);
  return [count(devices.active, "active device"), ...gone].filter(Boolean).join(", ");
}

export function floorOf(floor: Floor | null): string {
  if (!floor) return "None. Each device's own policy still holds.";
  return [
    floor.epsilon === null ? "No limit on ε." : `At most ε = ${floor.epsilon} for each device, at δ = ${floor.delta}.`,
    `Modes: ${floor.modes.join(", ")}.`,
    floor.min_survivors && `An update without noise leaves only in a secure sum of at least ${floor.min_survivors}.`,
    floor.raw_statistics ? "Raw statistics may leave." : "No raw statistics leave.",
  ]
    .filter(Boolean)
    .join(" ");
}

export function signInOf({ sign_in: terms }: Population): string {
  if (!terms) return "Not required. Anyone who has the link can enrol.";
  return `Required: a token from ${terms.issuer} for ${terms.audience}, checked against ${count(terms.keys, "key")}.`;
}

const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;

export function fleet(job: Job): string {
  const gone = (["retired", "revoked", "left"] as const).map((kind) => job[kind] && `${grouped(job[kind])} ${kind}`);
  const seen = `${grouped(job.seen)} seen in the last ${span(job.seen_seconds)}`;
  const idle = Object.entries(job.standing_by ?? {}).map(
    ([reason, devices]) => `${grouped(devices)} standing by (${reason.replaceAll("_", " ")})`,
  );
  return [`${count(job.enrolled, "device")} enrolled`, `${grouped(job.working)} at work`, seen, ...idle, ...gone]
    .filter(Boolean)
    .join(", ");
}

/** Say how the next version is coming along. */
export function pace(job: Job): string {
  const time = span(job.seconds_since_version);
  const since = job.version ? `${time} since version ${grouped(job.version)}` : `No version after ${time}`;
  return `${since}, with ${grouped(job.buffered)} of ${count(job.devices_per_round, "update")} towards the next.`;
}

export function sentence(clause: string): string {
  return `${clause.charAt(0).toUpperCase()}${clause.slice(1).replace(/\.$/, "")}.`;
}

function span(seconds: number): string {
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? ["second", 1];
  return count(Math.floor(seconds / length), unit);
}
