// Reads threads' labels: from their checkpoints' metadata, from the application's table, and from their ids.

import { identifier, type Sql } from "../db/database.js";
import { idPatternKeys, idPatternReader, idPatternRegExp } from "../settings/patterns.js";
import type { LabelSources } from "../settings/settings.js";
import { type CheckedTable, checkTable, isAcceptablyMissing, threadKeysFor } from "./application-tables.js";
import { ASKED_THREADS, askedRows, askedValues, isShallow, type Layout } from "./layout.js";
import { showsRootSql } from "./lineage.js";

/** Every value that each key has had, the owner first. An empty list: the key was looked for, and there is none. */
export type Labels = Record<string, string[]>;

/** The labels of one conversation, and which value of each key is its owner. */
export interface LabelsAndOwners {
  labels: Labels;
  /** Has every key that was looked for in all of the archive. Null: nobody is known to own it. */
  owners: Record<string, string | null>;
}

/**
 * How a value came to a thread. `listed`: from the application's table or the thread's id. `input`: with a turn.
 * `answer`: only by carrying on a turn that began without it, as an approver does, which makes nobody the owner.
 * `other`: with any other checkpoint.
 */
export type LabelOrigin = "listed" | "input" | "answer" | "other";

export interface FoundLabel {
  key: string;
  value: string;
  origin: LabelOrigin;
  /** The ids of the first checkpoint that has it, and of the last one in the root namespace. */
  first: string;
  last?: string | null;
}

interface CheckpointLabels {
  found: FoundLabel[];
  /** Its oldest checkpoint, if that starts a conversation. */
  start: string | null;
  /** The first checkpoint that began a turn, or at which one was answered. */
  firstTurn: string | null;
}

/** Keys such as `constructor` are labels like any other. */
export function valuesOf(labels: Labels, key: string): string[] {
  return (Object.hasOwn(labels, key) && labels[key]) || [];
}

/** The labels in the metadata of every checkpoint, in every namespace, of those threads that have one. */
export async function readCheckpointLabels(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  keys: string[],
): Promise<Map<string, CheckpointLabels>> {
  const shallow = isShallow(layout.tables);
  const id = shallow ? "(r.checkpoint::jsonb->>'id')" : "r.checkpoint_id::text";
  const checkpoints = `select ${id} as id, ${showsRootSql("r")} as root, r.metadata::jsonb ${askedRows(layout, "checkpoints")}`;
  const firstAnswer = `(select min(r.checkpoint_id::text collate "C") ${askedRows(layout, "checkpoint_writes")}
    and r.channel = '__resume__')`;
  const start = `(select r.checkpoint_id::text ${askedRows(layout, "checkpoints")} and r.parent_checkpoint_id is null
    and r.checkpoint_id::text = (select min(r.checkpoint_id::text collate "C") ${askedRows(layout, "checkpoints")}) collate "default"
    and ${showsRootSql("r")} limit 1)`;
  const rows = await sql.query<CheckpointLabels & { id: string }>(
    `select asked.as_text as id, (${labelsSql(checkpoints, "$3", firstAnswer)}) as found,
       ${shallow ? "null" : start} as start,
       least(${firstAnswer}, ${firstInputSql(checkpoints)}) as "firstTurn" from ${ASKED_THREADS}`,
    [...askedValues(layout, threadIds), keys],
  );
  return new Map(rows.map(({ id, ...labels }) => [id, labels]));
}

/** A checkpoint of an archive, with its metadata as JSON text. */
export interface ArchivedMetadata {
  id: string;
  namespace: string;
  json: string;
}

/**
 * The labels in the metadata of archived checkpoints. Postgres turns each value into text, so that it reads as for a
 * live thread.
 */
export async function readArchivedLabels(
  sql: Sql,
  checkpoints: ArchivedMetadata[],
  keys: string[],
): Promise<FoundLabel[]> {
  const relation = `select id, ${showsRootSql("r")} as root, metadata
    from unnest($1::text[], $2::text[], $3::text[]::jsonb[]) r(id, checkpoint_ns, metadata)`;
  const [row] = await sql.query<{ found: FoundLabel[] }>(`select (${labelsSql(relation, "$4", "null")}) as found`, [
    checkpoints.map(({ id }) => id),
    checkpoints.map(({ namespace }) => namespace),
    checkpoints.map(({ json }) => json),
    keys,
  ]);
  return row?.found ?? [];
}

function labelsSql(checkpoints: string, keys: string, firstAnswer: string): string {
  return `select coalesce(json_agg(labels), '[]') from (
    select key, value, coalesce(min(id collate "C"), '') as first, max(id collate "C") filter (where root) as last,
      case when bool_or(root and metadata->>'source' = 'input') then 'input'
        when min(id collate "C") > ${firstAnswer} or bool_or(root) and min(id collate "C") > ${firstInputSql(checkpoints)}
        then 'answer' else 'other' end as origin
    from (${checkpoints}) c, unnest(${keys}::text[]) key, lateral (select metadata->>key as value) v
    where value is not null group by key, value) labels`;
}

function firstInputSql(checkpoints: string): string {
  return `(select min(id collate "C") from (${checkpoints}) turn where root and metadata->>'source' = 'input')`;
}

/**
 * Joins two sets of labels of one conversation, such as a generation's and the next one's. The first one's owner is
 * kept.
 */
export function joinLabels(first: LabelsAndOwners | undefined, second: LabelsAndOwners): LabelsAndOwners {
  if (!first) return second;
  const owned = Object.entries(first.owners).filter(([, owner]) => owner !== null);
  const owners = { ...first.owners, ...second.owners, ...Object.fromEntries(owned) };
  const ownersFirst = Object.fromEntries(
    Object.entries(owners).map(([key, owner]) => [key, owner === null ? [] : [owner]]),
  );
  return { labels: unionOfLabels([ownersFirst, first.labels, second.labels]), owners };
}

export function unionOfLabels(all: Labels[]): Labels {
  const keys = new Set(all.flatMap((labels) => Object.keys(labels)));
  return Object.fromEntries(
    [...keys].map((key) => [key, [...new Set(all.flatMap((labels) => valuesOf(labels, key)))]]),
  );
}

// External labels are not in a thread's rows: they come from the application's table, or from the thread's id.

/** `labels` of the settings, for one schema. */
export interface ExternalLabelSources {
  schema: string;
  table?: (CheckedTable & { columns: Record<string, string> }) | undefined;
  idPattern?: string | undefined;
}

/** What JavaScript's `trim` removes, as a regular expression of Postgres. */
const WHITESPACE = String.raw`[\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]+`;

export async function checkExternalLabelSources(
  sql: Sql,
  { table, idPattern }: LabelSources,
  { schema, layout }: { schema: string; layout: Layout | null },
): Promise<ExternalLabelSources> {
  if (!table || (await isAcceptablyMissing(sql, table, { schema, layout }))) return { schema, idPattern };
  const checked = await checkTable(sql, "labels.table", table, schema);
  for (const [key, column] of Object.entries(table.columns)) checked.typeOf(`columns.${key}`, column);
  return { schema, idPattern, table: { ...checked, columns: table.columns } };
}

export function externalLabelKeys({ table, idPattern }: LabelSources | ExternalLabelSources): string[] {
  return [...Object.keys(table?.columns ?? {}), ...(idPattern ? idPatternKeys(idPattern) : [])];
}

/** Of several values that the table has for one key, none is taken for the owner. */
export async function readExternalLabels(
  sql: Sql,
  { table, idPattern }: ExternalLabelSources,
  threadIds: string[],
): Promise<(threadId: string) => FoundLabel[]> {
  const byKey = new Map<string | null, FoundLabel[]>();
  for (const [key, column] of Object.entries(table?.columns ?? {})) {
    if (!table) break;
    const rows = await sql.query<{ id: string; values: string[] }>(
      `select ${table.idText} as id, array_agg(distinct ${identifier(column)}::text) as values from ${table.name}
       where ${table.ofThreads} and ${identifier(column)} is not null group by 1`,
      [threadKeysFor(table, threadIds)],
    );
    for (const { id, values } of rows) {
      const origin = values.length === 1 ? "listed" : "answer";
      byKey.set(id, [
        ...(byKey.get(id) ?? []),
        ...values.map((value): FoundLabel => ({ key, value, origin, first: "" })),
      ]);
    }
  }
  const inId = idPattern === undefined ? () => [] : idPatternReader(idPattern);
  return (threadId) => [
    ...(byKey.get(table?.keyOf(threadId) ?? null) ?? []),
    ...inId(threadId).map(([key, value]): FoundLabel => ({ key, value, origin: "listed", first: "" })),
  ];
}

/**
 * SQL conditions on the thread id `id`, of which one holds if an external source gives it this value, or with null any value.
 * They may hold for other threads too.
 */
export function externalLabelSql(
  { table, idPattern }: ExternalLabelSources,
  id: string,
  [key, value]: [key: string, value: string | null],
  bind: (value: unknown) => string,
): string[] {
  const terms: string[] = [];
  const trimmed = (text: string): string =>
    `regexp_replace(${text}, ${bind(`^${WHITESPACE}|${WHITESPACE}$`)}, '', 'g')`;
  if (table && Object.hasOwn(table.columns, key)) {
    const column = trimmed(`${identifier(table.columns[key] ?? "")}::text`);
    const test = value === null ? "<> ''" : `= ${bind(value)}`;
    // Not `in`: a list too large to hash would be read again for each thread.
    terms.push(
      `exists (select from ${table.name} listed where ${table.id} = (${table.keySql(id)}) and ${column} ${test})`,
    );
  }
  if (idPattern !== undefined && idPatternKeys(idPattern).includes(key)) {
    const group = idPatternKeys(idPattern).indexOf(key) + 1;
    const expression = bind(idPatternRegExp(idPattern));
    terms.push(
      value === null
        ? `${id} ~ ${expression}`
        : `coalesce(${trimmed(`(regexp_match(${id}, ${expression}))[${group}]`)} = ${bind(value)}, false)`,
    );
  }
  return terms;
}
