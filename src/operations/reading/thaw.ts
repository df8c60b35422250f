import type { ArchiveRecord } from "../../catalog/archives.js";
import { NotReadyError } from "../../errors.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { readPinned } from "./read-pinned.js";

/** Asks for all of a thread's cold archives at once, since each takes hours. Returns the error to give the caller. */
export async function startThaw(context: Context, archives: ArchiveRecord[]): Promise<NotReadyError> {
  const store = await context.store();
  for (const archive of archives) {
    // Asking for one that is not cold would be an error.
    const cause = await readPinned(context, archive).catch((failure: unknown) => failure);
    if (cause instanceof NotReadyError) await store.thaw(archive);
  }
  return new NotReadyError(`Thread ${quoted(archives[0]?.threadId ?? "")} is in cold storage, and its thaw has begun`, {
    hint: "Try again in some hours.",
    cliHint: "Run this again in some hours. `coldthread restore --queue` has a worker wait for it.",
  });
}

/** For a command that reads the whole store. It names no thread, so that thousands of them make one line. */
export function thawsBegun(command: string): NotReadyError {
  return new NotReadyError("Some archives are in cold storage, and their thaw has begun", {
    hint: `Run \`coldthread ${command}\` again in some hours.`,
  });
}
