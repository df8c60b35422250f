// Keeps erased threads out of the records of jobs. A job names a thread in a field `threadId`, or in a list
// `threadIds`, beside or below the field `schema`.
import { quoted } from "../base/text.js";
import { DROP_AT_END } from "../catalog/jobs.js";
import type { ThreadName } from "../catalog/journal.js";
import { shareJobsLock, takeJobsLock } from "../catalog/locks.js";
import { findLayout } from "../checkpoints/layout.js";
import { type Sql, storableIds } from "../db/database.js";
import { matchesPattern } from "../settings/patterns.js";
import { threadsWithContent } from "./find-threads.js";

type Fields = Record<string, unknown>;
type IsErased = (schema: string | undefined, threadId: string) => boolean;

export const ERASED = "(erased)";
const DETAILS = ["request", "state", "result", "problem"];
/** The fields whose text may quote any thread's id, and those whose text says nothing of a thread. */
const SENTENCES = ["message", "cliMessage", "reason"];
const KINDS = ["schema", "result", "code"];

/** For an erasure's own transaction. A job that is unfinished does the rest of its work, and no more. */
export async function eraseFromJobs(tx: Sql, { schema, threadId }: ThreadName): Promise<void> {
  await takeJobsLock(tx);
  const inJson = (text: string): string => JSON.stringify(text).slice(1, -1);
  const jobs = await tx.query<{ id: string; ended: boolean; request: Fields | null }>(
    `select id, finished_at is not null as ended, ${DETAILS} from coldthread.jobs
      where (request is not null or result is not null or run is null)
        and (strpos(concat(${DETAILS}), $1) > 0 or strpos(concat(${DETAILS}), $2) > 0 or asked->>'labelled' = 'true')
      for update`,
    [inJson(threadId), inJson(quoted(threadId))],
  );
  for (const { id, ended, ...details } of jobs) {
    const { request } = details;
    const scope = [request?.schemas ?? request?.schema ?? "*", request?.toSchema ?? []].flat() as string[];
    if (!scope.some((pattern) => matchesPattern(pattern, schema))) continue;
    const blanked = blank(details, undefined, (of = schema, each) => of === schema && each === threadId) as Fields;
    if (request?.as === threadId) blanked.request = { ...request, as: undefined, threadIds: [] };
    // A label may name the person whose thread this was.
    if (request?.where) blanked.request = ended ? null : { ...(blanked.request as Fields), [DROP_AT_END]: true };
    const unquote = (key: string, value: unknown): unknown =>
      typeof value === "string" && SENTENCES.includes(key) ? value.replaceAll(quoted(threadId), ERASED) : value;
    const values = DETAILS.map((name) => blanked[name] && JSON.stringify(blanked[name], unquote));
    await tx.query(`update coldthread.jobs set (${DETAILS}) = ($2, $3, $4, $5) where id = $1`, [id, ...values]);
  }
}

/** What a job may write in this transaction. It holds ids that it saw a while ago, and may have been erased since. */
export async function withoutErasedThreads<T>(tx: Sql, details: T): Promise<T> {
  await shareJobsLock(tx);
  const named = new Map<string, Set<string>>();
  blank(details, undefined, (schema, threadId) => {
    if (schema !== undefined) named.set(schema, (named.get(schema) ?? new Set<string>()).add(threadId));
    return false;
  });
  const erased = new Map<string | undefined, Set<string>>();
  for (const [schema, threadIds] of named) {
    const rows = await tx.query<{ id: string }>(
      `select id from unnest($2::text[]) id where exists (select from coldthread.tombstones)
        and exists (select from coldthread.tombstones where thread_digest = coldthread.thread_digest($1, id))`,
      [schema, storableIds([...threadIds])],
    );
    if (rows.length === 0) continue;
    // An erased thread's id may have been used again.
    const ids = rows.map(({ id }) => id);
    const inUse = await threadsWithContent(tx, { schema, hasCatalog: true, layout: await findLayout(tx, schema) }, ids);
    erased.set(schema, new Set(ids.filter((id) => !inUse.has(id))));
  }
  if (erased.size === 0) return details;
  return blank(details, undefined, (schema, threadId) => erased.get(schema)?.has(threadId) ?? false) as T;
}

/** An entry about an erased thread stays in its list, so that totals stay right, with no text but its `KINDS`. */
function blank(value: unknown, outerSchema: string | undefined, isErased: IsErased): unknown {
  if (Array.isArray(value)) return value.map((item) => blank(item, outerSchema, isErased));
  if (typeof value !== "object" || value === null) return value;
  const fields = value as Fields;
  const schema = typeof fields.schema === "string" ? fields.schema : outerSchema;
  if (typeof fields.threadId === "string" && isErased(schema, fields.threadId)) {
    const withoutText = (key: string, each: unknown): unknown =>
      typeof each === "string" && !KINDS.includes(key) ? ERASED : each;
    return JSON.parse(JSON.stringify(fields, withoutText));
  }
  return Object.fromEntries(
    Object.entries(fields).map(([key, each]) => [
      key,
      key === "threadIds" && Array.isArray(each)
        ? each.filter((id) => !isErased(schema, id))
        : blank(each, schema, isErased),
    ]),
  );
}
