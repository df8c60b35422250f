import type { Sql } from "../db/sql.js";
import { RefusedError } from "../errors.js";
import { type Layout, tableOf } from "./layout.js";
import { TABLE_NAMES } from "./tables.js";

type HazardKind = "foreign key" | "trigger" | "rule" | "child table";

/** Something that would make a delete destroy or change more than was archived. */
export interface Hazard {
  kind: HazardKind;
  message: string;
  hint: string;
}

const DELETE_TRIGGER_BIT = 8;

const HAZARDS = `
  with recursive family(oid) as (
    select unnest($1::regclass[])::oid
    union select inhrelid from pg_inherits join family on inhparent = family.oid)
  select 'foreign key' as kind, conname as name, conrelid::regclass::text as owner from pg_constraint
    where contype = 'f' and confdeltype in ('c', 'n', 'd') and confrelid in (table family)
    and conrelid <> all($3::regclass[])
  union all select 'trigger', tgname, tgrelid::regclass::text from pg_trigger
    where tgrelid in (table family) and not tgisinternal and tgenabled <> 'D'
      and tgtype & ${DELETE_TRIGGER_BIT} > 0 and tgname <> all($2::name[])
    and tgfoid not in (select p.oid from pg_proc p join pg_namespace n on n.oid = pronamespace where nspname = 'coldthread')
  union all select 'rule', rulename, ev_class::regclass::text from pg_rewrite
    where ev_class in (table family) and ev_type = '4'
  union all select 'child table', relname, inhparent::regclass::text from pg_inherits join pg_class c on c.oid = inhrelid
    where inhparent in (table family) and not relispartition`;

const EXPLANATIONS: Record<HazardKind, (name: string, owner: string) => Omit<Hazard, "kind">> = {
  "foreign key": (name, owner) => ({
    message: `Deleting a thread would change rows of ${owner}, which are not archived, through its foreign key ${name}`,
    hint: "Drop that key, or make it ON DELETE NO ACTION so that the threads it points at stay.",
  }),
  trigger: (name, owner) => ({
    message: `The trigger ${name} on ${owner} runs on delete, and what it does is unknown`,
    hint: "If it destroys nothing, list it under allowTriggers in the settings; otherwise disable it.",
  }),
  rule: (name, owner) => ({ message: `The rule ${name} rewrites deletes on ${owner}`, hint: "Drop the rule." }),
  "child table": (name, owner) => ({
    message: `${name} inherits from ${owner} and may have columns that an archive would miss`,
    hint: "Use declarative partitions instead.",
  }),
};

/** A foreign key of a table in `deletedToo` is no hazard. */
export async function findHazards(
  sql: Sql,
  layout: Layout,
  allowTriggers: string[],
  deletedToo: string[] = [],
): Promise<Hazard[]> {
  const tables = TABLE_NAMES.map((table) => tableOf(layout, table));
  const found = await sql.query<{ kind: HazardKind; name: string; owner: string }>(HAZARDS, [
    tables,
    allowTriggers,
    deletedToo,
  ]);
  return found.map(({ kind, name, owner }) => ({ kind, ...EXPLANATIONS[kind](name, owner) }));
}

export async function refuseHazards(
  sql: Sql,
  layout: Layout,
  allowTriggers: string[],
  deletedToo?: string[],
): Promise<void> {
  const [hazard] = await findHazards(sql, layout, allowTriggers, deletedToo);
  if (hazard) throw new RefusedError(hazard.message, { hint: hazard.hint });
}
