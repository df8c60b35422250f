import type { Sql } from "../db/sql.js";
import { ASKED_THREADS, askedRows, askedValues } from "./asked-threads.js";
import type { Layout } from "./layout.js";
import { showsRoot } from "./namespaces.js";
import { isShallow } from "./tables.js";

/** Every value that each key has had, the owner first. An empty list: the key was looked for, and there is none. */
export type Labels = Record<string, string[]>;

/** What one conversation's archive says of whose it is. */
export interface Labelling {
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

export interface CheckpointLabels {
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
  const checkpoints = `select ${id} as id, ${showsRoot("r")} as root, r.metadata::jsonb ${askedRows(layout, "checkpoints")}`;
  const firstAnswer = `(select min(r.checkpoint_id::text collate "C") ${askedRows(layout, "checkpoint_writes")}
    and r.channel = '__resume__')`;
  const start = `(select r.checkpoint_id::text ${askedRows(layout, "checkpoints")} and r.parent_checkpoint_id is null
    and r.checkpoint_id::text = (select min(r.checkpoint_id::text collate "C") ${askedRows(layout, "checkpoints")}) collate "default"
    and ${showsRoot("r")} limit 1)`;
  const rows = await sql.query<CheckpointLabels & { id: string }>(
    `select asked.as_text as id, (${labelsSql(checkpoints, "$3", firstAnswer)}) as found,
       ${shallow ? "null" : start} as start,
       least(${firstAnswer}, ${firstInput(checkpoints)}) as "firstTurn" from ${ASKED_THREADS}`,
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

/** The same for checkpoints from an archive. Postgres words each value, as it does for a live thread. */
export async function readArchivedLabels(
  sql: Sql,
  checkpoints: ArchivedMetadata[],
  keys: string[],
): Promise<FoundLabel[]> {
  const relation = `select id, ${showsRoot("r")} as root, metadata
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
        when min(id collate "C") > ${firstAnswer} or bool_or(root) and min(id collate "C") > ${firstInput(checkpoints)}
        then 'answer' else 'other' end as origin
    from (${checkpoints}) c, unnest(${keys}::text[]) key, lateral (select metadata->>key as value) v
    where value is not null group by key, value) labels`;
}

function firstInput(checkpoints: string): string {
  return `(select min(id collate "C") from (${checkpoints}) turn where root and metadata->>'source' = 'input')`;
}

/** Two accounts of one conversation, such as a generation and the next. The first one's owner stands. */
export function joinLabels(first: Labelling | undefined, second: Labelling): Labelling {
  if (!first) return second;
  const owned = Object.entries(first.owners).filter(([, owner]) => owner !== null);
  const owners = { ...first.owners, ...second.owners, ...Object.fromEntries(owned) };
  const ownersFirst = Object.fromEntries(
    Object.entries(owners).map(([key, owner]) => [key, owner === null ? [] : [owner]]),
  );
  return { labels: unionOf([ownersFirst, first.labels, second.labels]), owners };
}

export function unionOf(all: Labels[]): Labels {
  const keys = new Set(all.flatMap((labels) => Object.keys(labels)));
  return Object.fromEntries(
    [...keys].map((key) => [key, [...new Set(all.flatMap((labels) => valuesOf(labels, key)))]]),
  );
}
