import { z } from "zod";
import { count, inSchema, moment, repeatable, text, time } from "./common.js";

export const period = { since: moment.optional(), until: moment.optional() };

export const journalFilter = {
  ...inSchema,
  ...period,
  threadId: text.optional(),
  actor: text.optional(),
  case: text.optional(),
  action: repeatable(text),
};

export const journalEntry = z.object({
  seq: count,
  at: time,
  actor: z.string(),
  case: z.string().nullable(),
  action: z.string(),
  thread: z.string().nullable().describe("The thread's digest."),
  schema: z.string().nullable(),
  threadId: z.string().nullable().describe("Null once the thread is gone, unless the filter named it."),
  details: z.record(z.string(), z.unknown()),
  summary: z.string().describe("The details in words."),
  note: z.string().nullable(),
  hash: z.string(),
});
export type JournalEntry = z.infer<typeof journalEntry>;

export const journalVerdict = z.object({
  sound: z.boolean().describe("No fault, and nothing uncopied."),
  firstBadEntry: count.nullable(),
  faults: z.array(z.object({ entry: count, kind: z.string(), message: z.string() })),
  entries: count,
  head: z.object({ seq: count, hash: z.string() }),
  copiedThrough: count,
  uncopied: count.describe("Entries that the store lacks, so that their removal would not show."),
  unsealed: count,
  copyProblem: z.string().nullable().describe("Why the check could not copy them."),
});
