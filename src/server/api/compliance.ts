import { z } from "zod";
import { count, failures, grounds, inSchema, metadata, text, time, trouble } from "./common.js";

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
  ...inSchema,
  threadIds: z.array(text).min(1).max(1000).optional(),
  where: metadata.optional().describe("Metadata. Alone it chooses threads; with ids it narrows them."),
};

export const holdRequest = z.strictObject({ ...selection, case: grounds, reason: grounds });
export const holdReport = z.object({ case: z.string(), held: count, copied: count, failed: count, failures });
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
  reason: grounds,
  case: grounds.optional(),
  overrideRetention: z.boolean().default(false),
  dryRun: z.boolean().describe("Has no default: `false` is the confirmation."),
});

export const receipt = z
  .object({
    schema: z.string().nullable(),
    threadId: z.string().nullable(),
    digest: z.string(),
    outcome: z.enum(["erased", "pending", "refused", "failed", "would-erase"]),
    problem: trouble.nullable(),
    dryRun: z.boolean(),
    copy: z.boolean().describe("A restored copy of a thread that was asked for."),
    at: time,
    actor: z.string(),
    case: z.string().nullable(),
    destroyed: z.object({ rows: count, archives: count, objectVersions: count, uploads: count }),
    remains: z.object({
      objectVersions: z.array(z.unknown()),
      copies: z.array(z.unknown()),
      exportedBundles: count,
      untouched: z.array(z.string()),
    }),
  })
  .meta({ id: "Receipt" });
export type Receipt = z.infer<typeof receipt>;
export const receipts = z.object({ receipts: z.array(receipt).describe("A refusal is a receipt too: see `outcome`.") });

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
});
