// Loads an archive's rows into tables that have live rows or another shape, and creates LangGraph's tables where they
// are missing.

import { type ErrorDetails, RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  type Column,
  hasColumn,
  isShallow,
  keyColumns,
  type Layout,
  type PerTable,
  perTable,
  readShapes,
  rowsOf,
  TABLE_NAMES,
  type TableName,
  type TableShape,
  tableOf,
} from "../checkpoints/layout.js";
import { rootCallerSql, showsRootSql } from "../checkpoints/lineage.js";
import { identifier, identifiers, literal, qualified, type Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";

/** The hint, followed by the advice that always works: to restore into a new schema. */
function hintWithNewSchema(hint = ""): ErrorDetails {
  const elsewhere = "into a new schema, which gets the tables as they were archived.";
  return {
    hint: `${hint} An operator can restore it ${elsewhere}`.trim(),
    cliHint: `${hint} Restore it with --to-schema ${elsewhere}`.trim(),
  };
}

/** How the rows that a thread has now relate to an archive of it. */
type RowsRelation = "continues" | "no conversation" | "forked" | "different";

/** An archive's rows in temporary tables, from where they can be compared with live rows, converted and merged. */
export class Staging {
  private constructor(
    private readonly sql: Sql,
    private readonly archived: PerTable<TableShape>,
    private readonly layout: Layout,
    /** The id that the rows are to have. */
    private readonly threadId: string,
  ) {}

  static async create(sql: Sql, archived: PerTable<TableShape>, layout: Layout, threadId: string): Promise<Staging> {
    for (const table of TABLE_NAMES) {
      const { columns } = archived[table];
      await requireTypes(sql, columns);
      const definitions = columns.map((column) => `${identifier(column.name)} ${column.type}`);
      await sql.query(`create temporary table ${stagingTable(table)} (${definitions.join(", ")}) on commit drop`);
    }
    return new Staging(sql, archived, layout, threadId);
  }

  /** Where to `COPY` a member to. */
  target(table: TableName): string {
    return stagingTable(table);
  }

  /** Throws if the tables cannot take the rows without losing or inventing something. */
  async requireLosslessColumns(): Promise<void> {
    for (const table of TABLE_NAMES) {
      const name = tableOf(this.layout, table);
      for (const column of this.archived[table].columns) {
        if (column.name === "thread_id" || !(await this.wouldLoseData(table, column))) continue;
        throw new RefusedError(
          `${name} cannot hold the archive's data in the column ${quoted(column.name)}`,
          hintWithNewSchema(
            `Add the column as ${column.type}; for one of LangGraph's own, run a newer saver's setup().`,
          ),
        );
      }
    }
  }

  async compareWithLiveRows(): Promise<RowsRelation> {
    const archivedIds = `(select checkpoint_id::text from ${stagingTable("checkpoints")})`;
    const has = (table: TableName, condition: string): Promise<boolean> =>
      this.exists(`from (select * ${rowsOf(this.layout, table, [this.threadId])}) r where ${condition}`);
    // The shallow layout keeps no links, so only rows that are the archive's own can be accepted.
    if (isShallow(this.archived) || isShallow(this.layout.tables)) {
      for (const table of TABLE_NAMES) if (await this.hasRowsNotInArchive(table)) return "different";
      return "continues";
    }
    if ((await this.hasForked()) || (await this.answersLiveQuestion())) return "forked";
    if (await has("checkpoints", `checkpoint_id::text in ${archivedIds}`)) return "continues";
    if (await this.precedesFirstCheckpoint()) return "continues";
    if (await this.followsLiveRows()) return "continues";
    const inRoot = `checkpoint_ns in (select checkpoint_ns ${rowsOf(this.layout, "checkpoints", [this.threadId])}
      and ${showsRootSql("checkpoints")})`;
    if (await has("checkpoints", `${inRoot} and parent_checkpoint_id is null`)) return "different";
    if (await has("checkpoints", `parent_checkpoint_id::text in ${archivedIds}`)) return "continues";
    // A subgraph's first checkpoint has no parent, and names the one that called it in its metadata.
    if (await has("checkpoints", `${rootCallerSql("r")} collate "default" in ${archivedIds}`)) return "continues";
    if (await has("checkpoint_writes", `checkpoint_id::text in ${archivedIds}`)) return "continues";
    if (await has("checkpoints", inRoot)) return "different";
    // A subgraph can write before the checkpoint that called it has landed.
    if (await has("checkpoints", "true")) return "no conversation";
    return (await this.hasRowsNotInArchive("checkpoint_blobs")) ? "different" : "no conversation";
  }

  /**
   * Whether the two went on differently from a common past, as after a failover, and neither has the other's head. Their
   * values can have the same keys, so a merge would mix them.
   */
  private hasForked(): Promise<boolean> {
    const links = (alias: string): string => `checkpoint_id::text collate "C" as id,
      parent_checkpoint_id::text collate "C" as parent, ${showsRootSql(alias)} as root`;
    const goesOn = (side: string, other: string): string =>
      `exists (select from ${side} where parent in (table common) and id not in (select id from ${other}))`;
    return this.exists(
      `from (with live as (select ${links("checkpoints")} ${rowsOf(this.layout, "checkpoints", [this.threadId])}),
          archived as (select ${links("s")} from ${stagingTable("checkpoints")} s),
          common as (select id from live intersect (select id from archived union select parent from archived))
        select where ${goesOn("live", "archived")} and ${goesOn("archived", "live")}
          and (select max(id) from live where root) not in (table common)
          and (select max(id) from archived where root) not in (select id from live)) forked`,
    );
  }

  /**
   * Whether the archive waits on a later question of a task than the live rows do, as a backup's may. That question
   * overwrote the live one, so after a merge the user would see one question and answer the other.
   */
  private answersLiveQuestion(): Promise<boolean> {
    const [checkpoints, writes] = [stagingTable("checkpoints"), stagingTable("checkpoint_writes")];
    const liveCheckpoints = rowsOf(this.layout, "checkpoints", [this.threadId]);
    const id = `checkpoint_id::text collate "C"`;
    const liveRow = this.liveRowWithSameKey("checkpoint_writes");
    const ofTask = `select from ${writes} s where (s.checkpoint_ns, s.checkpoint_id, s.task_id) = (q.checkpoint_ns, q.checkpoint_id, q.task_id)`;
    return this.exists(
      `from (select * from ${writes} s where channel = '__interrupt__' and exists (select ${liveRow} and r.blob <> s.blob)) q
        where (select max(${id}) from ${checkpoints} s where ${showsRootSql("s")}) in (select ${id} ${liveCheckpoints})
          and not exists (${ofTask} and s.idx >= 0)
          and (exists (${ofTask} and s.channel = '__resume__' and not exists (select ${liveRow}))
            or (select max(${id}) from ${checkpoints}) > (select max(${id}) ${liveCheckpoints}))`,
    );
  }

  /** Whether the thread's beginning was out of sight when it was archived, as in a partition that was then detached. */
  private async followsLiveRows(): Promise<boolean> {
    const liveIds = `(select checkpoint_id::text ${rowsOf(this.layout, "checkpoints", [this.threadId])})`;
    const checkpoints = `from ${stagingTable("checkpoints")}`;
    return (await this.exists(checkpoints))
      ? this.exists(`${checkpoints} where parent_checkpoint_id::text in ${liveIds}`)
      : this.exists(`from ${stagingTable("checkpoint_writes")} where checkpoint_id::text in ${liveIds}`);
  }

  /**
   * Whether the archive has only writes and a subgraph's rows, which can land before their conversation's first
   * checkpoint. Alone they are not an earlier conversation.
   */
  private async precedesFirstCheckpoint(): Promise<boolean> {
    const checkpoints = `from ${stagingTable("checkpoints")} s`;
    if (await this.exists(checkpoints)) return !(await this.exists(`${checkpoints} where ${showsRootSql("s")}`));
    return !(await this.exists(`from ${stagingTable("checkpoint_blobs")}`));
  }

  /**
   * Whether a later turn started from a live checkpoint while one of its values was only in the archive. The runtime
   * takes a missing value for an empty one, so that turn ran without it, and no merge can put that right.
   */
  async turnRanWithoutValues(): Promise<boolean> {
    if (isShallow(this.archived) || isShallow(this.layout.tables)) return false;
    const live = (table: TableName): string => rowsOf(this.layout, table, [this.threadId]);
    return this.exists(
      `from (select * ${live("checkpoints")}) c join ${stagingTable("checkpoint_blobs")} b on b.checkpoint_ns = c.checkpoint_ns
          and b.version = c.checkpoint->'channel_versions'->>b.channel and b.type <> 'empty'
        where not exists (select ${live("checkpoint_blobs")}
            and (checkpoint_ns, channel, version) = (b.checkpoint_ns, b.channel, b.version))
          and (exists (select ${live("checkpoints")} and parent_checkpoint_id = c.checkpoint_id
                and metadata->>'source' <> 'loop')
            or exists (select ${live("checkpoint_writes")} and checkpoint_id = c.checkpoint_id and channel = '__resume__'))`,
    );
  }

  /** Inserts the rows whose keys the thread lacks, so that a live row always wins. Returns how many. */
  async merge(): Promise<number> {
    let inserted = 0;
    for (const table of TABLE_NAMES) {
      const columns = this.commonColumns(table);
      const [result] = await this.sql.query<{ count: number }>(
        `with inserted as (
            insert into ${tableOf(this.layout, table)} (${identifiers(columns.map((column) => column.name))})
            overriding system value select ${columns.map((column) => this.converted(table, column)).join(", ")}
            from ${stagingTable(table)} s where not exists (select ${this.liveRowWithSameKey(table)})
            on conflict do nothing returning 1)
          select count(*)::int from inserted`,
      );
      inserted += result?.count ?? 0;
      // Another unique constraint, or a trigger, can swallow a row without an error.
      if (
        await this.exists(`from ${stagingTable(table)} s where not exists (select ${this.liveRowWithSameKey(table)})`)
      ) {
        throw new RefusedError(`${tableOf(this.layout, table)} turned some of the rows away`, hintWithNewSchema());
      }
    }
    await this.sql.query(`drop table ${TABLE_NAMES.map(stagingTable).join(", ")}`);
    return inserted;
  }

  private async wouldLoseData(table: TableName, column: Column): Promise<boolean> {
    const target = this.commonColumns(table).find(({ name }) => name === column.name);
    const value = `s.${identifier(column.name)}`;
    if (target?.type === column.type) return false;
    // A column that only ever held its default, as `task_path` often does, holds no data.
    const kept = target
      ? `${this.converted(table, target)}::text::${column.type}`
      : (constantDefault(column) ?? "null");
    const differs = `${value}::text is distinct from (${kept})::${column.type}::text`;
    return this.exists(`from ${stagingTable(table)} s where ${differs}`).catch((error: unknown) => {
      if (sqlState(error)?.startsWith("22")) return true;
      throw error;
    });
  }

  /** Whether the thread has a row that the archive does not have exactly. */
  private hasRowsNotInArchive(table: TableName): Promise<boolean> {
    const same = this.commonColumns(table).map((column) => {
      const cast = column.type === "bytea" ? "" : "::text";
      return `r.${identifier(column.name)}${cast} is not distinct from ${this.converted(table, column)}${cast}`;
    });
    return this.exists(
      `from (select * ${rowsOf(this.layout, table, [this.threadId])}) r
        where not exists (select from ${stagingTable(table)} s where ${[this.sameKey(table), ...same].join(" and ")})`,
    );
  }

  private liveRowWithSameKey(table: TableName): string {
    return `from (select * ${rowsOf(this.layout, table, [this.threadId])}) r where ${this.sameKey(table)}`;
  }

  private sameKey(table: TableName): string {
    const key = keyColumns(table, this.layout.tables[table]);
    const columns = this.commonColumns(table).filter((column) => key.includes(column.name));
    return columns.map((column) => `r.${identifier(column.name)} = ${this.converted(table, column)}`).join(" and ");
  }

  /** The table's columns that the archive has too. */
  private commonColumns(table: TableName): Column[] {
    return this.layout.tables[table].columns.filter((column) => hasColumn(this.archived[table], column.name));
  }

  private converted(table: TableName, target: Column): string {
    if (target.name === "thread_id") return `${literal(this.threadId)}::${target.type}`;
    const source = this.archived[table].columns.find((column) => column.name === target.name);
    return `s.${identifier(target.name)}${source?.type === target.type ? "" : `::text::${target.type}`}`;
  }

  private async exists(from: string): Promise<boolean> {
    return (await this.sql.query(`select ${from} limit 1`)).length > 0;
  }
}

/** Throws if a table insists on a column that the archive does not have. */
export function requireColumns(archived: PerTable<TableShape>, layout: Layout, hasRows: PerTable<number>): void {
  for (const table of TABLE_NAMES.filter((name) => hasRows[name] > 0)) {
    const needed = layout.tables[table].columns.find(
      (column) => column.notNull && column.default === null && !hasColumn(archived[table], column.name),
    );
    if (needed) {
      const message = `${tableOf(layout, table)} needs a value for ${quoted(needed.name)}, which the archive does not have`;
      throw new RefusedError(message, hintWithNewSchema("Give the column a default."));
    }
  }
}

/** Where to `COPY` each table's members to, if all can go straight in. */
export function directTargets(archived: PerTable<TableShape>, layout: Layout): PerTable<string> | null {
  const fits = TABLE_NAMES.every((table) =>
    archived[table].columns.every(({ name, type }) =>
      layout.tables[table].columns.some((column) => column.name === name && column.type === type),
    ),
  );
  const names = (table: TableName): string => identifiers(archived[table].columns.map((column) => column.name));
  return fits ? perTable((table) => `${tableOf(layout, table)} (${names(table)})`) : null;
}

function stagingTable(table: TableName): string {
  return qualified("pg_temp", `coldthread_${table}`);
}

const LITERAL = /^('([^'\\]|'')*'(::[a-z ]+(\[\])?)?|-?\d+(\.\d+)?|true|false)$/;
const KNOWN_DEFAULT_CALL =
  /^(now\(\)|clock_timestamp\(\)|gen_random_uuid\(\)|CURRENT_(TIMESTAMP|DATE)|LOCALTIMESTAMP)$/;

/** The default, if it is a constant. */
function constantDefault(column: Column): string | null {
  return column.default !== null && LITERAL.test(column.default) ? column.default : null;
}

/** Creates whichever of LangGraph's tables the schema lacks, as they were archived. The caller holds the setup lock. */
export async function createMissingTables(
  sql: Sql,
  schema: string,
  tables: PerTable<TableShape>,
  migrations: number[] | null,
): Promise<void> {
  const [found] = await sql.query("select from pg_namespace where nspname = $1", [schema]);
  if (!found) await sql.query(`create schema ${identifier(schema)}`);
  const existing = await readShapes(sql, schema);
  const created: string[] = [];
  for (const table of TABLE_NAMES.filter((name) => !existing[name])) {
    const { columns, primaryKey, indexes } = tables[table];
    const name = qualified(schema, table);
    await requireTypes(sql, columns);
    const key = primaryKey.length > 0 ? [`primary key (${identifiers(primaryKey)})`] : [];
    await sql.query(`create table ${name} (${[...columns.map(columnDefinition), ...key].join(", ")})`);
    for (const index of indexes) {
      await sql.query(
        `create index if not exists ${identifier(index.name)} on ${name} (${identifiers(index.columns)})`,
      );
    }
    created.push(name);
  }
  const migrationsTable = qualified(schema, "checkpoint_migrations");
  const [hasMigrationsTable] = await sql.query(
    "select from pg_tables where schemaname = $1 and tablename = 'checkpoint_migrations'",
    [schema],
  );
  if (!hasMigrationsTable && created.length > 0) {
    await sql.query(`create table ${migrationsTable} (v integer primary key)`);
    await sql.query(`insert into ${migrationsTable} select distinct unnest($1::int[]) order by 1`, [migrations ?? []]);
    created.push(migrationsTable);
  }
  await revokeDefaultGrants(sql, created);
}

/** An archive's types go into SQL, so each must first pass Postgres's own parser as a type and nothing more. */
async function requireTypes(sql: Sql, columns: Column[]): Promise<void> {
  const [unknown] = await sql.query<{ type: string }>(
    "select type from unnest($1::text[]) type where to_regtype(type) is null",
    [columns.map((column) => column.type)],
  );
  if (unknown) {
    throw new RefusedError(`The archive has a column of type ${quoted(unknown.type)}, which this database lacks`, {
      hint: "Create that type, or its extension, and restore again.",
    });
  }
}

/** An expression from an archive is never run unless it is known. Without its default, a column must allow NULL. */
function columnDefinition(column: Column): string {
  const known =
    column.default !== null && KNOWN_DEFAULT_CALL.test(column.default) ? column.default : constantDefault(column);
  const notNull = column.notNull && (column.default === null || known !== null);
  return `${identifier(column.name)} ${column.type}${notNull ? " not null" : ""}${known ? ` default ${known}` : ""}`;
}

/** Default privileges would open restored conversations to roles that nobody chose for them. */
async function revokeDefaultGrants(sql: Sql, tables: string[]): Promise<void> {
  const grants = await sql.query<{ statement: string }>(
    `select distinct format('revoke all on %s from %s', c.oid::regclass,
        case when grantee = 0 then 'public' else grantee::regrole::text end) as statement
      from pg_class c, aclexplode(c.relacl) where c.oid = any($1::regclass[]) and grantee <> c.relowner`,
    [tables],
  );
  for (const { statement } of grants) await sql.query(statement);
}
