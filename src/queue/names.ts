import { createHash } from "node:crypto";
import { readDeployment } from "../catalog/binding.js";
import type { Sql } from "../db/sql.js";

/** Fit for a queue's name or a job's id, whatever the value holds. */
export function digest(value: unknown): string {
  return createHash("sha256").update(JSON.stringify(value)).digest("hex").slice(0, 20);
}

/** After the store and the database both, so that neither another deployment nor a copy of this one shares its jobs. */
export async function queueName(sql: Sql): Promise<string> {
  return `coldthread-${digest(await readDeployment(sql))}`;
}

export function laneNames(name: string): Record<"sweeps" | "batches" | "restores" | "chores", string> {
  return { sweeps: `${name}-sweep`, batches: `${name}-batch`, restores: `${name}-rehydrate`, chores: `${name}-chore` };
}
