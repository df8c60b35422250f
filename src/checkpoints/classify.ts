import type { ThreadState } from "../settings/settings.js";
import { latest, timeOfTs, timesOf } from "./activity.js";
import type { Evidence } from "./evidence.js";
import { isTriggerName, type Reading, readTrigger, type Trigger } from "./triggers.js";

/** Keys of `versions_seen` that are not nodes. */
const NOT_NODES = ["__input__", "__interrupt__"];

const MOST_CAUTIOUS_FIRST: ThreadState[] = ["waiting", "unknown", "stopped", "failed", "finished"];

/** The rules of docs/states.md, for all of a thread's roots. It is finished only when nothing says otherwise. */
export function classify(roots: Evidence[]): ThreadState {
  const headed = roots.filter(({ headId }) => headId !== null);
  const states = headed.map(classifyRoot);
  const endOf = (some: Evidence[]): number | undefined => latest(some.flatMap(activityOf))?.getTime();
  const state = MOST_CAUTIOUS_FIRST.find((each) => states.includes(each)) ?? "unknown";
  // Rows under no root that has a head may be a run that is only starting.
  return state === "finished" && endOf(roots) !== endOf(headed) ? "unknown" : state;
}

/** Among these times are the root's first and last. */
export function activityOf(evidence: Evidence): Date[] {
  return timesOf(
    [evidence.firstId, evidence.lastId, evidence.firstWriteId, evidence.lastWriteId],
    [evidence.headTs, ...(evidence.otherTs ?? [])],
  );
}

function classifyRoot(evidence: Evidence): ThreadState {
  if (evidence.interrupted) return "waiting";
  if (evidence.format === null || timeOfTs(evidence.headTs ?? "") === null) return "unknown";
  if (evidence.errored) return "failed";
  const readings = readChannels(evidence);
  if (evidence.midStep || evidence.parentSends || readings.includes("pending")) return "stopped";
  if (readings.includes("unclear")) return "unknown";
  const headTime = latest(timesOf([evidence.headId], [evidence.headTs]));
  return latest(activityOf(evidence))?.getTime() === headTime?.getTime() ? "finished" : "unknown";
}

function readChannels({ triggers, versionsSeen }: Evidence): Reading[] {
  const held = triggers ?? [];
  const readings = held.filter(({ channel }) => isTriggerName(channel)).map(readTrigger);
  if (!versionsSeen) return readings;
  const nodeChannels = held.filter(({ channel }) => !isTriggerName(channel));
  return [...readings, ...readOtherWiring(nodeChannels, versionsSeen)];
}

/** For graphs that may not route through `branch:to:` channels: early runtimes, `Graph` and a bare `Pregel`. */
function readOtherWiring(nodeChannels: Trigger[], versionsSeen: Record<string, unknown>): Reading[] {
  const nodes = Object.keys(versionsSeen).filter((name) => !NOT_NODES.includes(name));
  if (nodes.length === 0 && "__input__" in versionsSeen) return ["pending"];
  const followed = nodes.flatMap((node) => Object.keys(versionsSeen[node] ?? {}));
  const readings = nodeChannels.map((trigger) => readNodeChannel(trigger, followed));
  const wiredByHand = followed.some((channel) => !isTriggerName(channel) && !Object.hasOwn(versionsSeen, channel));
  return wiredByHand ? [...readings, "unclear"] : readings;
}

/** A node that has just run fills its own channel, whether or not an edge leads on from it. */
function readNodeChannel(trigger: Trigger, followed: string[]): Reading {
  const reading = readTrigger(trigger);
  if (reading !== "pending" || followed.includes(trigger.channel)) return reading;
  // A plain edge would have been followed in the same step as the node's conditional one.
  // `branch:to:` names where an edge leads, so it says nothing of a node called "to".
  const branched = trigger.channel !== "to" && followed.some((name) => name.startsWith(`branch:${trigger.channel}:`));
  return branched ? "idle" : "unclear";
}
