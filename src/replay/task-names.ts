import { createHash } from "node:crypto";
import { entriesOf, field, textField, type Value } from "../serde/value.js";
import { SENDS, triggeredNode } from "./channels.js";
import type { Link } from "./history.js";
import { channelsAt } from "./state.js";

export interface TaskName {
  node: string | null;
  input?: Value | undefined;
}

const [PULL, PUSH] = ["__pregel_pull", "__pregel_push"];

/** Returns a function that tells which node a task that ran from this checkpoint was. */
export function taskNamer(link: Link | undefined): (taskId: string, path: string | null) => TaskName {
  const channels = link ? channelsAt(link) : new Map<string, Value | undefined>();
  const sends = link ? sendsAt(link, channels.get(SENDS)) : [];
  let byId: Map<string, TaskName> | undefined;
  return (taskId, path) => {
    if (path?.startsWith(`~${PULL}, `)) return { node: path.slice(PULL.length + 3) };
    const sendIndex = /^~__pregel_push, (\d+)/.exec(path ?? "")?.[1];
    if (sendIndex !== undefined) return sends[Number(sendIndex)] ?? { node: null };
    byId ??= link ? possibleTasks(link, channels, sends) : new Map();
    return byId.get(taskId) ?? { node: null };
  };
}

/** Before format 4 they are found only in the parent's writes. */
function sendsAt({ parent, conversation }: Link, stored: Value | undefined): TaskName[] {
  const written = parent?.writes.filter((write) => write.channel === SENDS) ?? [];
  // A Topic channel of JS may be stored as a pair: the values seen, and the current ones.
  const listed = Array.isArray(stored) && Array.isArray(stored[1]) ? stored[1] : stored;
  const sends = Array.isArray(listed) ? listed : written.map((write) => conversation.open(write.stored));
  return sends.map((send) => ({ node: textField(send, "node") ?? null, input: field(send, "args") }));
}

/** Older JS savers store no task path, but a task's id is a hash of its node's name: work out the ids that could be. */
function possibleTasks(link: Link, channels: Map<string, Value | undefined>, sends: TaskName[]): Map<string, TaskName> {
  const tasks = new Map<string, TaskName>();
  const step = field(link.metadata, "step");
  if (typeof step !== "number") return tasks;
  const idOf = (node: string, ...rest: unknown[]): string => {
    const namespace = link.namespace === "" ? node : `${link.namespace}|${node}`;
    return uuid5(link.id, JSON.stringify([namespace, String(step + 1), node, ...rest]));
  };

  const ranNext = entriesOf(field(link.children[0]?.checkpoint, "versions_seen"));
  const triggers = ranNext.flatMap(([node, seen]) => entriesOf(seen).map(([channel]) => ({ node, channel })));
  for (const channel of channels.keys()) triggers.push({ node: triggeredNode(channel) ?? "", channel });
  for (const { node, channel } of triggers) {
    if (node !== "" && channels.get(channel) !== undefined) tasks.set(idOf(node, PULL, [channel]), { node });
  }
  for (const [index, send] of sends.entries()) tasks.set(idOf(send.node ?? "", PUSH, String(index)), send);
  return tasks;
}

function uuid5(namespace: string, name: string): string {
  const hash = createHash("sha1")
    .update(Buffer.from(namespace.replaceAll("-", ""), "hex"))
    .update(name)
    .digest();
  hash.writeUInt8((hash.readUInt8(6) & 0x0f) | 0x50, 6);
  hash.writeUInt8((hash.readUInt8(8) & 0x3f) | 0x80, 8);
  return hash.toString("hex", 0, 16).replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}
