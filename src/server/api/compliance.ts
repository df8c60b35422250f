import { z } from "zod";
import {
  count,
  dateOrTime,
  failure,
  failures,
  metadata,
  reasonAndCase,
  repeatable,
  schemaChoice,
  shortText,
  text,
  threadState,
  threadStatus,
  time,
  unlabelled,
} from "./fields.js";

export const hold = z
  .object({
    id: z.string(),
    schema: z.string(),
    threadId: z.string().nullable().describe("Null for a hold on a filter."),
    filter: z.record(z.string(), z.string()).nullable(),
    filterId: z.string().nullable().describe("The hold on a filter that brought this thread in."),
    case: z.string(),
    reason: z.string(),
    placedBy: z.string(),
    placedAt: time,
  })
  .meta({ id: "Hold" });
export type Hold = z.infer<typeof hold>;

export const selection = {
  ...schemaChoice,
  threadIds: z.array(text).min(1).max(1000).optional(),
  where: metadata.optional().describe("Labels. Alone they choose threads; with ids they narrow them."),
  since: dateOrTime.optional().describe("Only threads active at or after this time."),
  until: dateOrTime.optional().describe("Only threads active before this time."),
};

export const extractRequest = z.strictObject({
  ...selection,
  prefix: text.optional().describe("The beginning of the id."),
  statuses: z.array(threadStatus).min(1).optional(),
  states: z.array(threadState).min(1).optional(),
  held: z.boolean().optional().describe("`true`: only threads under a hold."),
  damaged: z.boolean().optional().describe("`true`: only threads with a damaged archive."),
  format: z.enum(["parquet", "jsonl"]).default("parquet"),
  ...reasonAndCase,
});

export const holdRequest = z.strictObject({ ...selection, case: shortText, reason: shortText });
export const holdReport = z.object({
  case: z.string(),
  held: count,
  copied: count,
  unlabelled,
  failed: count,
  failures,
});
export const releaseReport = z.object({
  case: z.string(),
  released: count,
  stillHeld: count,
  erasuresFreed: count,
  failed: count,
  failures,
});

export const eraseRequest = z.strictObject({
  ...selection,
  reason: shortText,
  case: shortText.optional(),
  overrideRetention: z.boolean().default(false),
  unrelatedTo: z
    .array(shortText)
    .optional()
    .describe("Cases whose filter hold the unlabelled threads among these are no part of."),
  preview: text.optional().describe("From the dry run. The request is refused if it would now take anything else."),
  dryRun: z.boolean().describe("Has no default: `false` is the confirmation."),
});

export const receipt = z
  .object({
    schema: z.string().nullable(),
    threadId: z.string().nullable(),
    digest: z.string(),
    outcome: z.enum(["erased", "pending", "refused", "failed", "would-erase"]),
    problem: failure.nullable(),
    dryRun: z.boolean(),
    copy: z.boolean().describe("A restored copy of a thread that was asked for."),
    at: time,
    actor: z.string(),
    case: z.string().nullable(),
    receiptId: z.string().nullable(),
    unlabelled,
    mayBelongTo: z
      .array(z.string())
      .describe("If it was refused for want of a label: the cases to name in `unrelatedTo`."),
    destroyed: z.object({ rows: count, archives: count, objectVersions: count, uploads: count, tableRows: count }),
    remains: z.object({
      objectVersions: z.array(z.unknown()),
      copies: z.array(z.unknown()),
      exportedBundles: count,
      extracts: z
        .array(z.object({ id: z.string(), folder: z.string().nullable(), at: time, actor: z.string() }))
        .describe("Extracts that still have the thread. `folder` is null for a download."),
      tables: z.array(z.string()).describe("Tables that may hold more of the thread."),
      untouched: z.array(z.string()),
    }),
  })
  .meta({ id: "Receipt" });
export type Receipt = z.infer<typeof receipt>;
export const receipts = z.object({ receipts: z.array(receipt).describe("A refusal is a receipt too: see `outcome`.") });

const threadName = z.object({ schema: z.string(), threadId: z.string() });

export const erasure = receipts
  .extend({
    id: z.string().nullable().describe("Fetches it again. Null if nothing was recorded."),
    outcome: receipt.shape.outcome.describe("The worst among its parts."),
    dryRun: z.boolean(),
    preview: z.string(),
    at: time,
    actor: z.string(),
    case: z.string().nullable(),
    selection: z.looseObject({
      ...schemaChoice,
      where: metadata.optional(),
      since: time.optional(),
      until: time.optional(),
    }),
    participated: z
      .array(threadName)
      .describe("Threads that have the labels, and that the person does not own alone. They stay."),
    unlabelled,
    longTermStore: z.object({
      outcome: z.enum([...receipt.shape.outcome.options, "left"]),
      items: count,
      vectors: count,
      notes: z.array(z.string()).describe("What was left, and why."),
    }),
  })
  .meta({ id: "Erasure" });
export type Erasure = z.infer<typeof erasure>;

export const pendingErasures = z.object({
  waiting: z.array(
    z.object({
      schema: z.string(),
      threadId: z.string(),
      reason: z.string(),
      requestedBy: z.string(),
      case: z.string().nullable(),
      requestedAt: time,
    }),
  ),
  unfinished: z.array(z.object({ digest: z.string(), erasedAt: time, lockedUntil: time.nullable() })),
  storeItems: z.array(
    z.object({
      where: z.record(z.string(), z.string()),
      requestedBy: z.string(),
      case: z.string().nullable(),
      requestedAt: time,
    }),
  ),
});

export const period = { since: dateOrTime.optional(), until: dateOrTime.optional() };

export const journalFilter = {
  ...schemaChoice,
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
