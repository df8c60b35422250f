// The names of the channels that LangGraph itself writes to.

export const MESSAGES = "messages";
export const START = "__start__";
export const SENDS = "__pregel_tasks";
export const INTERRUPT = "__interrupt__";
export const RESUME = "__resume__";
export const ERROR = "__error__";
export const RETURN = "__return__";
export const CALLER_TASK_ID = "00000000-0000-0000-0000-000000000000";

const SIGNALS = new Set([INTERRUPT, RESUME, ERROR, "__error_source_node__", "__scheduled__"]);
const RUNTIME_CHANNEL = /^(__start__$|__start__:|start:|branch:|join:|__pregel_|__no_writes__$|__return__$)/;

/** Whether the channel carries an interrupt, an answer or an error. A task that wrote only these has not finished. */
export function isSignal(channel: string): boolean {
  return SIGNALS.has(channel);
}

/** Whether the channel is the application's own, as opposed to the runtime's bookkeeping. */
export function isStateChannel(channel: string): boolean {
  return !SIGNALS.has(channel) && !RUNTIME_CHANNEL.test(channel);
}

/** The node that a value in this channel starts. */
export function triggeredNode(channel: string): string | undefined {
  if (channel === START) return START;
  return /^(start|branch|join):/.test(channel) ? channel.slice(channel.lastIndexOf(":") + 1) : undefined;
}

/** By code unit, as Postgres orders LangGraph's ids, and the same in every locale. */
export function compareText(a: string, b: string): number {
  return a < b ? -1 : Number(a > b);
}
