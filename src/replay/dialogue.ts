// What was said in a thread: each message once, with its tool calls and their results. Search and extract read threads
// through this in bulk, so it builds no step and no state but the last.

import { addToGroup } from "../base/collections.js";
import { type Call, messageParts, toolCallsOf } from "../encodings/message-parts.js";
import { entriesOf, isFields, type Message, sameValue, tagged, type Value } from "../encodings/value.js";
import { type BranchPosition, branchPositions } from "./branches.js";
import { sharedStart } from "./changes.js";
import { compareText, isStateChannel, MESSAGES, RETURN, START } from "./channels.js";
import { itemsWithin, messageOf } from "./find-messages.js";
import {
  type Conversation,
  type History,
  hasDeletedParent,
  type LinkedCheckpoint,
  readHistory,
  sourceOf,
  strayWrites,
  timeOf,
  versionAt,
} from "./history.js";
import type { DecodeOptions, Reason } from "./model.js";
import { IncompleteReasons } from "./reasons.js";
import { hasMessageReducer, overwriteOf, toMessage } from "./reducers.js";
import { latestState, messageChannelOf, messagesOf } from "./state.js";
import { channelAt, channelNames, isDelta, storedValue } from "./stored-values.js";
import { createStepFinder } from "./tasks.js";
import type { ThreadRows, WriteRow } from "./thread-rows.js";

export interface Dialogue {
  /** In the order said: also those that were removed later, and those of subgraphs and of abandoned branches. */
  messages: DialogueMessage[];
  toolCalls: DialogueToolCall[];
  /** False if a message may be missing, or it is not known which are final. */
  complete: boolean;
  reasons: Reason[];
}

/** Where something was said. */
export interface Origin {
  /** The `number` of the step that says it. Null, as are `checkpointId` and `time`, if its checkpoint is gone. */
  step: number | null;
  checkpointId: string | null;
  time: string | null;
  namespace: string;
  conversation: number;
  branch: number;
  /** A later fork left it behind, or an edit replaced it. An edited message is listed again in its new words. */
  superseded: boolean;
  /** Written after `step` by a task that reached no checkpoint. */
  pending: boolean;
}

export interface DialogueMessage extends Origin {
  message: Message;
  channel: string;
  /** Whether it is among the replay's `messages`. */
  final: boolean;
}

export interface DialogueToolCall extends Origin, Call {
  final: boolean;
  /** The message that makes the call. */
  message: DialogueMessage;
  /** Null if none is stored: the call awaits approval, or the run ended first. */
  result: DialogueMessage | null;
  /** What a `builtIn` tool returned, which is part of the message that calls it. */
  builtInResult?: Value;
}

export function readDialogue(rows: ThreadRows, options: DecodeOptions = {}): Dialogue {
  return dialogueOf(readHistory(rows, options));
}

export function dialogueOf({ conversations, head }: History): Dialogue {
  const reasons = new IncompleteReasons();
  if (!head) reasons.add("no-checkpoint", true);
  const parts = conversations.map((conversation) => new DialogueReader(conversation, reasons).read(head));
  const list = reasons.list();
  return {
    messages: parts.flat(),
    toolCalls: parts.flatMap(pairToolCalls),
    complete: list.length === 0,
    reasons: list,
  };
}

/** Which of the messages said so far may be the one that is met again. */
interface Match {
  /** None of an earlier step may. */
  since: number;
  accepts(said: DialogueMessage): boolean;
}

const ANY: Match = { since: 0, accepts: () => true };
const NONE: Match = { since: Number.POSITIVE_INFINITY, accepts: () => false };

/** Finds what the items of one list are copies of, by their words. No two are copies of the same message. */
class CopyFinder {
  readonly claimed = new Set<DialogueMessage>();
  /** Where each search stopped, so that many messages with the same words are passed only once. */
  readonly #reached = new Map<Match, Map<string, number>>();

  find(message: Message, sameWords: DialogueMessage[], match: Match): DialogueMessage | undefined {
    const hasId = message.id !== undefined;
    const key = `${hasId} ${wordsOf(message)}`;
    const reached = this.#reached.get(match) ?? new Map<string, number>();
    this.#reached.set(match, reached);
    let at = reached.get(key) ?? sameWords.length;
    let found: DialogueMessage | undefined;
    while (!found && at > 0) {
      const said = sameWords[--at] as DialogueMessage;
      if ((said.step ?? 0) < match.since) at = 0;
      else if (!(hasId && said.message.id !== undefined) && !this.claimed.has(said) && match.accepts(said))
        found = said;
    }
    reached.set(key, at);
    return found;
  }
}

interface PlacedWrite {
  write: WriteRow;
  pending: boolean;
}

/**
 * A message is stored many times: as input, as a write, in each later state, and in subgraphs. Its id tells the copies
 * from a new message. But an input or a write often has no id yet, and some applications give none, so there the words
 * must do, within the steps where a copy can appear: a user may well say "yes" twice.
 */
class DialogueReader {
  readonly #said: DialogueMessage[] = [];
  /** Each wording of the message with that id. */
  readonly #byId = new Map<string, DialogueMessage[]>();
  readonly #byWords = new Map<string, DialogueMessage[]>();
  /** Said as an input or a pending write, so that the next state may have them. */
  readonly #awaitingState = new Set<DialogueMessage>();
  /** What each input step was the first to say, as it was given. */
  readonly #inputs = new Map<LinkedCheckpoint | undefined, [DialogueMessage, Message][]>();
  readonly #positions: Map<LinkedCheckpoint, BranchPosition>;

  constructor(
    private readonly conversation: Conversation,
    private readonly reasons: IncompleteReasons,
  ) {
    this.#positions = branchPositions(conversation);
  }

  read(head: LinkedCheckpoint | undefined): DialogueMessage[] {
    const writesByStep = new Map<LinkedCheckpoint, PlacedWrite[]>();
    for (const checkpoint of this.conversation.checkpoints.values()) {
      const writes = checkpoint.writes.filter(({ channel }) => channel === RETURN || isStateChannel(channel));
      const stepOf = writes.length > 0 ? createStepFinder(checkpoint) : undefined;
      for (const write of writes) {
        const { step = checkpoint, pending = true } = stepOf?.(write) ?? {};
        addToGroup(writesByStep, step, { write, pending });
      }
      this.#readStep(checkpoint, writesByStep.get(checkpoint) ?? []);
    }
    const placed = this.#said.length;
    this.#readStrayRows();
    // What has lost its checkpoint is older than what has not.
    const stray = this.#said.splice(placed);
    if (head?.conversation === this.conversation) this.#markFinal(head);
    this.#markEdited();
    return stray.concat(this.#said);
  }

  #readStep(step: LinkedCheckpoint, writes: PlacedWrite[]): void {
    const { parent } = step;
    this.reasons.checkForm(step, false);
    this.reasons.checkLinks(step);
    const changed = channelNames(step).filter(
      (channel) =>
        isStateChannel(channel) && (step.shallowVersion || versionAt(step, channel) !== versionAt(parent, channel)),
    );
    const values = changed.map((channel) => ({ channel, value: storedValue(step, channel) }));
    // A channel that holds one message repeats the end of a list, which must therefore come first.
    const rank = ({ channel, value }: (typeof values)[number]): number =>
      channel === MESSAGES ? 0 : Array.isArray(value) ? 1 : 2;
    values.sort((a, b) => rank(a) - rank(b) || compareText(a.channel, b.channel));

    // Each run from one input gives its messages new ids.
    const inputs = sourceOf(step) === "loop" ? this.#inputs.get(startOf(step)) : undefined;
    for (const [said, given] of inputs ?? []) said.message = given;

    const applied = writes.filter(({ pending }) => !pending).map(({ write }) => write);
    for (const write of applied) if (isDelta(step, write.channel)) this.#readWrite(step, write, false);
    for (const { channel, value } of values) if (value !== undefined) this.#readStored(step, channel, value);
    for (const write of applied) if (!isDelta(step, write.channel)) this.#readWrite(step, write, false);
    if (sourceOf(step) === "input") this.#readInput(step);
    for (const { write, pending } of writes) if (pending) this.#readWrite(step, write, true);
  }

  #readStored(step: LinkedCheckpoint, channel: string, value: Value): void {
    const before = step.parent && storedValue(step.parent, channel);
    const kept = Array.isArray(before) && Array.isArray(value) ? sharedStart(before, value) : 0;
    const messages = this.#messagesIn(kept > 0 ? (value as Value[]).slice(kept) : value, channel);
    if (messages.length === 0) return;
    const origin = this.#originOf(step, false);
    // With no earlier value to compare with, any of these may have been said before.
    const isSnapshot = isDelta(step, channel) || tagged(before, "unreadable") !== undefined || !step.parent;
    if (isSnapshot) {
      this.#meetAll(messages, origin, channel, ANY);
      return;
    }
    const earlier = this.#messagesIn(kept > 0 ? (before as Value[]).slice(kept) : (before ?? []), channel);
    const stays = alignWith(earlier);
    const [copy, finder] = [this.#copiesAt(step, channel), new CopyFinder()];
    for (const message of messages) this.#meet(message, origin, channel, stays(message) ? ANY : copy, finder);
  }

  #readWrite(step: LinkedCheckpoint, { channel, stored, namespace }: WriteRow, pending: boolean): void {
    const written = this.conversation.decode(stored);
    const overwrite = overwriteOf(written);
    const takesText = (): boolean =>
      overwrite === undefined && isDelta(step, channel) && hasMessageReducer(step, channel);
    const messages = this.#messagesIn(overwrite ?? written, channel, takesText);
    if (messages.length === 0) return;
    const origin = { ...this.#originOf(step, pending), namespace };
    const count = this.#said.length;
    if (overwrite !== undefined || namespace !== step.namespace) this.#meetAll(messages, origin, channel, ANY);
    else if (pending) this.#meetAll(withoutCopyOfState(messages, step, channel), origin, channel, this.#inputAt(step));
    else if (isDelta(step, channel)) this.#meetAll(messages, origin, channel, this.#copiesAt(step, channel));
    // The step's state has been read, so this adds only what the reducer dropped at once.
    else this.#meetAll(messages, origin, channel, channel === RETURN ? this.#copiesAt(step, channel) : ANY);
    if (pending) for (const said of this.#said.slice(count)) this.#awaitingState.add(said);
  }

  #readInput(step: LinkedCheckpoint): void {
    const input = channelAt(step, START);
    if (input === undefined) return;
    const isState = isFields(input) && !messageOf(input);
    const count = this.#said.length;
    for (const [channel, value] of isState ? entriesOf(input) : [[START, input] as const]) {
      const messages = this.#messagesIn(overwriteOf(value) ?? value, channel);
      if (messages.length === 0) continue;
      const origin = this.#originOf(step, false);
      // A subgraph is given what its caller has, and some clients send the whole conversation with each turn.
      if (this.#positions.get(step)?.depth) this.#meetAll(messages, origin, channel, ANY);
      else this.#meetAll(withoutCopyOfState(messages, step, channel), origin, channel, NONE);
    }
    for (const said of this.#said.slice(count)) {
      this.#awaitingState.add(said);
      addToGroup(this.#inputs, step, [said, said.message]);
    }
  }

  #readStrayRows(): void {
    const { conversation } = this;
    const writes = strayWrites(conversation).flat();
    if (writes.length > 0 && !conversation.shallow) this.reasons.add("pruned-history", false);
    const checkpoints = [...conversation.checkpoints.values()];
    const blobs = checkpoints.length === 0 || checkpoints.some(hasDeletedParent) ? [...conversation.blobs] : [];
    const rows = [...writes, ...blobs.sort(([a], [b]) => compareText(a, b)).map(([, blob]) => blob)];
    for (const { channel, namespace, stored } of rows) {
      if (!stored || !(channel === RETURN || isStateChannel(channel))) continue;
      const value = conversation.decode(stored);
      const origin = { step: null, checkpointId: null, time: null, namespace, conversation: conversation.number };
      const messages = this.#messagesIn(overwriteOf(value) ?? value, channel);
      this.#meetAll(messages, { ...origin, branch: 1, superseded: false, pending: false }, channel, ANY);
    }
  }

  /** What this step may copy: the input before it, what its subgraphs said, and what it put in another channel. */
  #copiesAt(step: LinkedCheckpoint, channel: string): Match {
    const [{ namespace, number }, parent] = [step, startOf(step)];
    if (!parent || (sourceOf(parent) === "input" && this.#positions.get(step)?.depth)) return ANY;
    const accepts = (said: DialogueMessage): boolean => {
      if (said.step === parent.number) return this.#awaitingState.has(said);
      if (said.step === number) return said.channel !== channel;
      return (said.step ?? 0) > (step.parent ?? parent).number && said.namespace !== namespace;
    };
    return { since: parent.number, accepts };
  }

  #inputAt(step: LinkedCheckpoint): Match {
    return { since: step.number, accepts: (said) => !said.pending && this.#awaitingState.has(said) };
  }

  #meetAll(messages: Message[], origin: Origin, channel: string, match: Match): void {
    const finder = new CopyFinder();
    for (const message of messages) this.#meet(message, origin, channel, match, finder);
  }

  /** Lists the message unless it is a copy. */
  #meet(message: Message, origin: Origin, channel: string, match: Match, finder: CopyFinder): void {
    const { id } = message;
    const wordings = id === undefined ? undefined : this.#byId.get(id);
    const sameWords = wordings ? undefined : this.#byWords.get(wordsOf(message));
    const known = wordings
      ? wordings.findLast((said) => sameWording(said.message, message))
      : sameWords && finder.find(message, sameWords, match);
    finder.claimed.add(known ?? this.#add(message, origin, channel));
    if (!known) return;
    if (id !== undefined && !wordings) {
      known.message = message;
      this.#byId.set(id, [known]);
    }
    // A rerun can take over what an abandoned branch wrote.
    if (id !== undefined && known.superseded && !origin.superseded && origin.step !== null) known.superseded = false;
  }

  #add(message: Message, origin: Origin, channel: string): DialogueMessage {
    const said = { ...origin, message, channel, final: false };
    this.#said.push(said);
    if (message.id !== undefined) addToGroup(this.#byId, message.id, said);
    addToGroup(this.#byWords, wordsOf(message), said);
    this.reasons.checkValue(message, false, channel);
    return said;
  }

  /** `takesText`: whether the reducer is known to take a bare text for the user's. */
  #messagesIn(value: Value, channel: string, takesText?: () => boolean): Message[] {
    const messages: Message[] = [];
    for (const { item, message } of itemsWithin(value, channel)) {
      if (message && message.type !== "remove") messages.push(message);
      else if (typeof item === "string" && takesText?.()) messages.push(toMessage(item));
      else if (tagged(item, "unreadable"))
        this.reasons.checkValue(item, false, channel === START ? undefined : channel);
    }
    return messages;
  }

  #originOf(step: LinkedCheckpoint, pending: boolean): Origin {
    const { branch = 1, superseded = false } = this.#positions.get(step) ?? {};
    return {
      step: step.number,
      checkpointId: step.id,
      time: timeOf(step),
      namespace: step.namespace,
      conversation: this.conversation.number,
      branch,
      superseded,
      pending,
    };
  }

  /** Leaves exactly one final entry for each of the replay's messages. */
  #markFinal(head: LinkedCheckpoint): void {
    const { state, unmerged } = latestState(head);
    const channel = messageChannelOf(state);
    if (channel === null) return;
    this.reasons.checkValue(state.get(channel) ?? null, true, channel);
    if (unmerged.has(channel)) this.reasons.add("pending-writes", true, channel);
    const likeliestLast = new Map<string, DialogueMessage[]>();
    const takeByWords = (words: string): DialogueMessage | undefined => {
      const rank = (said: DialogueMessage): number => Number(!said.superseded && said.channel === channel);
      const left = likeliestLast.get(words) ?? this.#byWords.get(words)?.toSorted((a, b) => rank(a) - rank(b)) ?? [];
      likeliestLast.set(words, left);
      while (left.at(-1)?.final) left.pop();
      return left.pop();
    };
    const unmatched: Message[] = [];
    for (const message of messagesOf(state).reverse()) {
      const said =
        message.id === undefined
          ? takeByWords(wordsOf(message))
          : this.#byId.get(message.id)?.findLast((each) => !each.final && sameWording(each.message, message));
      if (said) Object.assign(said, { message, final: true, superseded: false });
      else unmatched.push(message);
    }
    for (const message of unmatched.reverse()) this.#add(message, this.#originOf(head, false), channel).final = true;
  }

  #markEdited(): void {
    for (const wordings of this.#byId.values()) {
      if (wordings.length === 1) continue;
      const current = wordings.find(({ final }) => final) ?? wordings.findLast(({ superseded }) => !superseded);
      for (const said of wordings) said.superseded = !said.final && said !== current;
    }
  }
}

/** The checkpoint that the step ran from. To run from an earlier one again, LangGraph first saves a copy of it. */
function startOf({ parent }: LinkedCheckpoint): LinkedCheckpoint | undefined {
  let start = parent;
  while (start?.parent && sourceOf(start) === "fork") start = start.parent;
  return start;
}

/** Returns a function to call with each message of a later list in turn. It tells whether `earlier` had that one. */
function alignWith(earlier: Message[]): (message: Message) => boolean {
  const places = new Map<string, number[]>();
  for (let at = earlier.length - 1; at >= 0; at--) addToGroup(places, wordsOf(earlier[at] as Message), at);
  let reached = -1;
  return (message) => {
    const left = places.size > 0 ? (places.get(wordsOf(message)) ?? []) : [];
    let at = left.pop();
    while (at !== undefined && at <= reached) at = left.pop();
    reached = at ?? reached;
    return at !== undefined;
  };
}

/** Drops the beginning of an input or a write, if that is all that the channel holds already. */
function withoutCopyOfState(messages: Message[], step: LinkedCheckpoint, channel: string): Message[] {
  const held = storedValue(step, channel);
  if (!Array.isArray(held) || held.length >= messages.length) return messages;
  const repeats = held.every((item, at) => wordsOf(toMessage(item)) === wordsOf(messages[at] as Message));
  return repeats ? messages.slice(held.length) : messages;
}

const wordsByMessage = new WeakMap<Message, string>();

/** The same for all copies of a message, also for one in a shorthand, whose arguments may be text. */
function wordsOf(message: Message): string {
  let words = wordsByMessage.get(message);
  if (words === undefined) {
    const { type, content, toolCalls = [], toolCallId = "" } = message;
    const calls = toolCalls.map(({ id, name }) => `${id} ${name}`);
    words = `${type} ${toolCallId} ${calls} ${typeof content === "string" ? content : JSON.stringify(content)}`;
    wordsByMessage.set(message, words);
  }
  return words;
}

/** For two messages with one id: whether the later is a copy, and not an edit. */
function sameWording(a: Message, b: Message): boolean {
  if (a === b) return true;
  if (a.type !== b.type || !sameValue(a.content, b.content) || a.toolCalls?.length !== b.toolCalls?.length)
    return false;
  return (a.toolCalls ?? []).every((call, at) => {
    const other = b.toolCalls?.[at];
    const comparable = typeof call.args === typeof other?.args;
    return call.id === other?.id && call.name === other.name && (!comparable || sameValue(call.args, other.args));
  });
}

/** Some models number their calls afresh in each turn, so a result answers the latest call with its id. */
function pairToolCalls(messages: DialogueMessage[]): DialogueToolCall[] {
  const calls: DialogueToolCall[] = [];
  const byKey = new Map<string, DialogueToolCall[]>();
  for (const said of messages) {
    const { message, channel, ...origin } = said;
    for (const made of message.type === "ai" ? toolCallsOf(message) : []) {
      const { id, name } = made;
      if (made.builtIn) {
        const part = messageParts(message).find((each) => each.kind === "result" && each.callId === id);
        calls.push({
          ...origin,
          ...made,
          message: said,
          result: null,
          ...(part && "value" in part && { builtInResult: part.value }),
        });
        continue;
      }
      const sameKey = byKey.get(id ?? name);
      // A message that is edited after its tools ran keeps their results.
      const earlier = sameKey?.at(-1);
      const isEdit = message.id !== undefined && earlier?.message.message.id === message.id && earlier.message !== said;
      const result = isEdit && earlier.result?.superseded === false ? earlier.result : null;
      const call = { ...origin, ...made, message: said, result };
      calls.push(call);
      addToGroup(byKey, id ?? name, call);
    }
    if (message.type !== "tool" && message.type !== "function") continue;
    const call = callAnsweredBy(said, byKey.get(message.toolCallId || message.name || "") ?? []);
    if (call && (!call.result || (call.result.superseded && !said.superseded))) call.result = said;
  }
  return calls;
}

/** How far back a result looks among calls that share an id, as those of parallel subgraphs or of one message can. */
const CALLS_SHARING_ID = 64;

function callAnsweredBy(result: DialogueMessage, sameId: DialogueToolCall[]): DialogueToolCall | undefined {
  const recent = sameId.slice(-CALLS_SHARING_ID);
  const near = recent.filter(({ namespace }) => namespace === result.namespace);
  const candidates = near.length > 0 ? near : recent;
  const latest = candidates.findLast(({ superseded }) => (result.superseded ? true : !superseded)) ?? candidates.at(-1);
  return candidates.find((call) => call.message === latest?.message && !call.result) ?? latest;
}
