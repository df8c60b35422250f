import { type ErasureRequest, lockErasureRequest } from "../../catalog/erasures.js";
import type { Sql } from "../../db/sql.js";

export interface Erasing {
  salt: string;
  dryRun: boolean;
  /** Whether the request is already on record. */
  waiting?: boolean;
  /** For rows that a run wrote after the thread was erased. They go only while they are just that. */
  late?: boolean;
  /** The digests of the threads that this one is a restored copy of, the original first. */
  copyOf?: string[];
}

/** Since it was listed, the request has been cancelled, or carried out by another process. */
export class NoLongerWaiting extends Error {}

export async function requireStillWanted(tx: Sql, request: ErasureRequest, { waiting }: Erasing): Promise<void> {
  if (waiting && !(await lockErasureRequest(tx, request))) throw new NoLongerWaiting();
}
