// Sets again the pauses that a lost database had, from the journal entries that only the store kept.
import { addPause } from "../catalog/control.js";
import type { EntryContent } from "../catalog/journal-chain.js";
import type { Sql } from "../db/database.js";

type NotedEntry = EntryContent & { note?: string };

/** Takes the recovered entries in order. A pause that the catalog already has stays, whatever they say. */
export class RecoveredPauses {
  #standing: NotedEntry[] = [];

  read(entry: NotedEntry): void {
    if (entry.action !== "pause" && entry.action !== "resume") return;
    const ended = entry.action === "pause" ? this.#replacedBy(entry) : this.#liftedBy(entry);
    this.#standing = this.#standing.filter((pause) => pause !== ended);
    if (entry.action === "pause") this.#standing.push(entry);
  }

  /** Returns how many stand. */
  async save(tx: Sql): Promise<number> {
    for (const { actor, note, at } of this.#standing) await addPause(tx, actor, note ?? "Its reason was lost", at);
    return this.#standing.length;
  }

  /** The first release had one pause at a time, with no number. */
  #replacedBy({ actor, note, details }: NotedEntry): NotedEntry | undefined {
    return this.#standing.find((pause) =>
      details.pause === undefined ? pause.details.pause === undefined : pause.actor === actor && pause.note === note,
    );
  }

  /** The reason counts for more than the number, which an upgrade or an earlier rebuild may have changed. */
  #liftedBy({ note, details }: NotedEntry): NotedEntry | undefined {
    const sameNumber = this.#standing.filter((pause) => pause.details.pause === details.pause);
    const sameReason = (pause: NotedEntry): boolean => note !== undefined && pause.note === note;
    return (
      sameNumber.find(sameReason) ??
      this.#standing.find(sameReason) ??
      sameNumber.find((pause) => note === undefined || pause.note === undefined)
    );
  }
}
