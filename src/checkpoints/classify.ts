import type { ThreadState } from "../settings/settings.js";
import { latest, timeOfTs, timesOf } from "./activity.js";
import type { Evidence } from "./evidence.js";
import { isTriggerName, type Reading, readTrigger, type Trigger } from "./triggers.js";

/** Keys of `versions_seen` that are not nodes. */
const NOT_NODES = ["__input__", "__interrupt__"];

/** The rules of docs/states.md. A thread is finished only when nothing says otherwise. */
export function classify(evidence: Evidence, lastActivity: Date | null): ThreadState {
  if (evidence.headId === null) return "unknown";
  if (evidence.interrupted) return "waiting";
  if (evidence.format === null || timeOfTs(evidence.headTs ?? "") === null) return "unknown";
  if (evidence.errored) return "failed";
  const readings = readChannels(evidence);
  if (evidence.midStep || evidence.parentSends || readings.includes("pending")) return "stopped";
  if (readings.includes("unclear")) return "unknown";
  const headTime = latest(timesOf([evidence.headId], [evidence.headTs]));
  return lastActivity?.getTime() === headTime?.getTime() ? "finished" : "unknown";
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
