import { MAX_DEPTH, MAX_ENCODED_BYTES } from "../encodings/reader.js";
import { field, isFields, tagged, type UnreadableReason, type Value } from "../encodings/value.js";
import { compareText } from "./channels.js";
import type { Link } from "./history.js";
import type { Reason, ReasonCode } from "./model.js";
import { stateAt } from "./state.js";

const EXPLANATIONS: Record<ReasonCode, string> = {
  "no-checkpoint": "The thread has no checkpoint of its own, so its state is not known.",
  "pruned-history": "Some checkpoints were deleted, so part of the history is missing.",
  "damaged-checkpoint": "A checkpoint is not in the form that LangGraph writes.",
  "pending-writes":
    "Some tasks finished after the last checkpoint. Their writes are shown, but only the application can merge them into the state.",
  "missing-blob": "A checkpoint refers to a value that is not stored.",
  "delta-channel":
    "A DeltaChannel stores its writes, not its value. The writes are shown, but only the application can merge them.",
  encrypted: "The application encrypted some values, and its key was not given (COLDTHREAD_LANGGRAPH_AES_KEY).",
  "wrong-key":
    "COLDTHREAD_LANGGRAPH_AES_KEY is not the key that some values were encrypted with, or they have been altered.",
  pickle: "Some values are Python pickles, which are never loaded, because loading one runs code.",
  malformed: "Some values are not valid in the encoding that they claim.",
  "unknown-encoding": "Some values are in an encoding that coldthread does not know.",
  "too-deep": `Some values are nested more than ${MAX_DEPTH} levels deep.`,
  "too-large": `Some values are too large to decode: over ${MAX_ENCODED_BYTES / 2 ** 20} MiB, or of too many parts.`,
};

const NONE: UnreadableReason[] = [];

/** Gathers why a replay is incomplete, one entry for each kind of reason. */
export class Reasons {
  readonly #found = new Map<ReasonCode, { channels: Set<string>; affectsState: boolean }>();
  readonly #inside = new WeakMap<object, UnreadableReason[]>();

  add(code: ReasonCode, affectsState: boolean, channel?: string): void {
    const entry = this.#found.get(code) ?? { channels: new Set(), affectsState };
    entry.affectsState ||= affectsState;
    if (channel !== undefined) entry.channels.add(channel);
    this.#found.set(code, entry);
  }

  /** Returns whether the value is whole. */
  checkValue(value: Value, affectsState: boolean, channel?: string): boolean {
    const codes = this.#unreadableIn(value);
    for (const code of codes) this.add(code, affectsState, channel);
    return codes.length === 0;
  }

  /** Returns whether the state at this checkpoint is known in full. */
  checkState(link: Link, affectsState: boolean): boolean {
    const listed = field(link.checkpoint, "channel_versions");
    const sound = isFields(listed) || tagged(listed, "map") !== undefined;
    if (!sound) this.add("damaged-checkpoint", affectsState);
    const whole = [...stateAt(link)].map(([channel, value]) => this.checkValue(value, affectsState, channel));
    return sound && !whole.includes(false);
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
    if (typeof value !== "object" || value === null) return NONE;
    const own = tagged(value, "unreadable");
    if (own) return [own.reason];
    let codes = this.#inside.get(value);
    if (codes) return codes;
    codes = NONE;
    for (const part of Array.isArray(value) ? value : Object.values(value)) {
      const found = this.#unreadableIn(part);
      if (found.length > 0) codes = [...new Set([...codes, ...found])];
    }
    this.#inside.set(value, codes);
    return codes;
  }
}
