import { readFileSync } from "node:fs";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { gunzipSync } from "node:zlib";
import type pg from "pg";
import { from as copyFrom } from "pg-copy-streams";
import { createDatabase, type DatabaseOptions, type TestDatabase } from "./postgres.js";

export const CORPUS_NAMES = ["js", "js-legacy", "python", "python-shallow"] as const;
export type CorpusName = (typeof CORPUS_NAMES)[number];

/** What the runtime that wrote a thread says of it. test/fixtures/corpus/README.md explains the fields. */
export interface ExpectedThread {
  thread_id: string;
  schema: string;
  scenario: string;
  runtime: Record<string, string>;
  sql_edited: boolean;
  status:
    | "finished"
    | "waiting_dynamic"
    | "waiting_static"
    | "failed"
    | "unfinished"
    | "pending_after_update"
    | "no_checkpoint";
  rows: { checkpoints: number; checkpoint_blobs: number; checkpoint_writes: number };
  newest_ts: string | null;
  head_checkpoint_id: string | null;
  next: string[];
  interrupts: unknown[];
  errors: string[];
  tasks: { name: string; interrupts: unknown[]; error: string | null }[];
  root_history: string[];
  messages: { type: string; content: unknown }[] | null;
  values: unknown;
  traits: ("delta" | "encrypted" | "pickle" | "subgraph")[];
  aes_key_utf8?: string;
}

/** A database of its own that holds the dump, dropped as `createDatabase` drops one. */
export function loadCorpus(
  name: CorpusName | "providers",
  options: Pick<DatabaseOptions, "clusterUrl"> = {},
): Promise<TestDatabase> {
  const content = fixture(`${name}.sql.gz`);
  const fill = (owner: pg.Client) => runDump(owner, gunzipSync(content).toString());
  return createDatabase({ ...options, template: { content, fill } });
}

/** A database of its own that holds one of the small dumps in test/fixtures/inputs. */
export function loadInput(name: string): Promise<TestDatabase> {
  const content = readFileSync(new URL(`../fixtures/inputs/${name}.sql`, import.meta.url));
  return createDatabase({ template: { content, fill: (owner) => runDump(owner, content.toString()) } });
}

export function expectedThreads(name: CorpusName): ExpectedThread[] {
  return JSON.parse(gunzipSync(fixture(`${name}.expected.json.gz`)).toString()).threads;
}

function fixture(file: string): Buffer {
  return readFileSync(new URL(`../fixtures/corpus/${file}`, import.meta.url));
}

/** Runs a plain pg_dump without psql: stretches of SQL, with COPY blocks between them. */
async function runDump(client: pg.Client, dump: string): Promise<void> {
  const parts = dump.split(/(?<=\n)(COPY [^\n]+ FROM stdin;)\n(.*?)(?<=\n)\\\.\n/is);
  for (let at = 0; at < parts.length; at += 3) {
    const [statements = "", copy, rows = ""] = parts.slice(at, at + 3);
    await client.query(statements);
    if (copy) await pipeline(Readable.from([Buffer.from(rows)]), client.query(copyFrom(copy)));
  }
  await client.query("ANALYZE");
}
