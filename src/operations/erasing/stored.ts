import { z } from "zod";
import type { ErasureRequest, Tombstone } from "../../catalog/erasures.js";
import { ERASURES_PREFIX } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { readRecord, writeRecord } from "../storage/stored-records.js";

export type StoredTombstone = Omit<Tombstone, "finishedAt" | "lockedUntil" | "watchUntil">;

const storedTombstone = z.object({
  digest: z.string().regex(/^[0-9a-f]{64}$/),
  throughGeneration: z.int32().positive(),
  erasedAt: z.coerce.date(),
  lastActivity: z.null().or(z.coerce.date()),
  unreachedCopies: z.array(z.object({ server: z.string().nullable(), schema: z.string(), as: z.string().nullable() })),
});

const storedRequest = z.object({
  schema: z.string(),
  threadId: z.string(),
  reason: z.string(),
  overrideRetention: z.boolean(),
  requestedBy: z.string(),
  case: z.string().nullable(),
  requestedAt: z.coerce.date(),
  whileForgotten: z.boolean().nullish(),
  unrelatedTo: z.array(z.string()).nullish(),
  owner: z.record(z.string(), z.string()).nullish(),
});

export function requestsPrefix(digest: string): string {
  return `${ERASURES_PREFIX}${digest}/request`;
}

export function tombstoneKey({ digest, throughGeneration }: Tombstone): string {
  return `${ERASURES_PREFIX}${digest}/${String(throughGeneration).padStart(6, "0")}.tombstone`;
}

export function requestKey(digest: string, request: ErasureRequest): string {
  return `${requestsPrefix(digest)}${request.overrideRetention ? "-override" : ""}.json`;
}

export function storeTombstone(context: Context, tombstone: Tombstone): Promise<void> {
  return writeRecord(context, tombstoneKey(tombstone), storedTombstone, tombstone);
}

export function storeRequest(context: Context, digest: string, request: ErasureRequest): Promise<void> {
  return writeRecord(context, requestKey(digest, request), storedRequest, request);
}

/** What the object under `erasures/` with this key says. */
export async function readStoredErasure(
  context: Context,
  key: string,
): Promise<{ tombstone?: StoredTombstone | null; request?: ErasureRequest | null }> {
  if (key.endsWith(".tombstone")) return { tombstone: await readRecord(context, key, storedTombstone) };
  return key.endsWith(".json") ? { request: await readRecord(context, key, storedRequest) } : {};
}
