import { appendJournal } from "../../catalog/journal.js";
import { UsageError } from "../../errors.js";
import type { Context } from "../context.js";

const MAX_LENGTH = 2000;

/** Checks the free text that justifies an action. The keys are the flags to blame. */
export function requireGrounds(texts: Record<string, string | undefined>): void {
  for (const [name, text] of Object.entries(texts)) {
    if (!text?.trim()) {
      throw new UsageError(`A ${name} is needed`, {
        cliMessage: `--${name} is needed`,
        hint: "It goes into the journal.",
      });
    }
    if (text.length > MAX_LENGTH || /[\0\p{Cs}]/u.test(text)) {
      const rule = `must be plain text of at most ${MAX_LENGTH} characters`;
      throw new UsageError(`The ${name} ${rule}`, {
        cliMessage: `--${name} ${rule}`,
        hint: "Refer to a ticket for the rest.",
      });
    }
  }
}

/** For operations that take no reason of their own. One that is about threads goes with their erasure. */
export async function recordReason(
  { db, author }: Context,
  action: "restore" | "export" | "sweep" | "resume",
  reason: string | undefined,
  threads?: { schema: string; threadId: string }[],
): Promise<void> {
  if (reason === undefined) return;
  const entry = { action: `${action}-asked`, note: reason };
  const entries = threads?.map(({ schema, threadId }) => ({ ...entry, thread: { schema, threadId } })) ?? [entry];
  await appendJournal(db, author, entries);
}
