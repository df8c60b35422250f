// Why a replay or a dialogue is not complete.

import { MAX_DEPTH, MAX_ENCODED_BYTES } from "../encodings/reader.js";
import { field, isFields, tagged, type UnreadableReason, type Value } from "../encodings/value.js";
import { sharedStart } from "./changes.js";
import { compareText } from "./channels.js";
import { hasDeletedParent, type LinkedCheckpoint } from "./history.js";
import type { Reason, ReasonCode } from "./model.js";
import { stateAt } from "./state.js";
import { channelsWithLostWrites } from "./stored-values.js";

const ALL_READABLE: UnreadableReason[] = [];

const EXPLANATIONS: Record<ReasonCode, string> = {
  "no-checkpoint": "The thread has no checkpoint of its own, so its state is not known.",
  "pruned-history": "Some checkpoints were deleted, so part of the history is missing.",
  "damaged-checkpoint": "A checkpoint is not in the form that LangGraph writes.",
  "pending-writes":
    "Some tasks finished after the last checkpoint. Their writes are shown, but only the application can merge them into the state.",
  "missing-blob": "A checkpoint refers to a value that is not stored.",
  "delta-channel":
    "A DeltaChannel stores its writes, not its value, and this one's reducer is the application's own. The writes are shown, but only the application can merge them.",
  encrypted: "The application encrypted some values, and its key was not given (COLDTHREAD_LANGGRAPH_AES_KEY).",
  "wrong-key":
    "COLDTHREAD_LANGGRAPH_AES_KEY is not the key that some values were encrypted with, or they have been altered.",
  pickle: "Some values are Python pickles, which are never loaded, because loading one runs code.",
  malformed: "Some values are not valid in the encoding that they claim.",
  "unknown-encoding": "Some values are in an encoding that coldthread does not know.",
  "too-deep": `Some values are nested more than ${MAX_DEPTH} levels deep.`,
  "too-large": `Some values are too large to decode: over ${MAX_ENCODED_BYTES / 2 ** 20} MiB, or of too many parts.`,
};

/** Gathers why a replay is incomplete, one entry for each kind of reason. */
export class IncompleteReasons {
  readonly #found = new Map<ReasonCode, { channels: Set<string>; affectsState: boolean }>();
  readonly #unreadableByValue = new WeakMap<object, UnreadableReason[]>();
  /** By channel. The next step's list mostly begins with it. */
  readonly #lastReadableList = new Map<string, Value[]>();

  add(code: ReasonCode, affectsState: boolean, channel?: string): void {
    const entry = this.#found.get(code) ?? { channels: new Set(), affectsState };
    entry.affectsState ||= affectsState;
    if (channel !== undefined) entry.channels.add(channel);
    this.#found.set(code, entry);
  }

  /** Returns whether every part of the value is readable. */
  checkValue(value: Value, affectsState: boolean, channel?: string): boolean {
    const codes = this.#unreadableIn(value);
    for (const code of codes) this.add(code, affectsState, channel);
    return codes.length === 0;
  }

  /** Returns whether the checkpoint lists its channels, as an intact one does. */
  checkForm(checkpoint: LinkedCheckpoint, affectsState: boolean): boolean {
    const versions = field(checkpoint.body, "channel_versions");
    const intact = isFields(versions) || tagged(versions, "map") !== undefined;
    if (!intact) this.add("damaged-checkpoint", affectsState);
    return intact;
  }

  /** Notes what is gone from just before this checkpoint. */
  checkLinks(checkpoint: LinkedCheckpoint): void {
    if (hasDeletedParent(checkpoint)) this.add("pruned-history", false);
    if (checkpoint.cyclic) this.add("damaged-checkpoint", false);
    for (const channel of channelsWithLostWrites(checkpoint)) this.add("missing-blob", false, channel);
  }

  /** Returns whether the state at this checkpoint is known in full. */
  checkState(checkpoint: LinkedCheckpoint, affectsState: boolean): boolean {
    const intact = this.checkForm(checkpoint, affectsState);
    const readable = [...stateAt(checkpoint)].map(([channel, value]) => {
      if (!Array.isArray(value)) return this.checkValue(value, affectsState, channel);
      const checked = sharedStart(this.#lastReadableList.get(channel) ?? [], value);
      const isReadable = this.checkValue(value.slice(checked), affectsState, channel);
      if (isReadable) this.#lastReadableList.set(channel, value);
      return isReadable;
    });
    return intact && !readable.includes(false);
  }

  list(): Reason[] {
    return (Object.keys(EXPLANATIONS) as ReasonCode[]).flatMap((code) => {
      const entry = this.#found.get(code);
      if (!entry) return [];
      const channels = [...entry.channels].sort(compareText);
      return { code, message: EXPLANATIONS[code], channels, affectsState: entry.affectsState };
    });
  }

  #unreadableIn(value: Value): readonly UnreadableReason[] {
    if (typeof value !== "object" || value === null) return ALL_READABLE;
    const own = tagged(value, "unreadable");
    if (own) return [own.reason];
    let codes = this.#unreadableByValue.get(value);
    if (codes) return codes;
    codes = ALL_READABLE;
    for (const part of Array.isArray(value) ? value : Object.values(value)) {
      const found = this.#unreadableIn(part);
      if (found.length > 0) codes = [...new Set([...codes, ...found])];
    }
    this.#unreadableByValue.set(value, codes);
    return codes;
  }
}
