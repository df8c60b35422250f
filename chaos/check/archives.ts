import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import pLimit from "p-limit";
import type pg from "pg";
import { rowDigests } from "./copy-file.js";
import { TABLES } from "./ledger.js";
import type { Objects } from "./objects.js";

/** As the catalog has it. */
export interface Archive {
  key: string;
  sha256: string;
  schema: string;
  thread: string;
  generation: number;
}

export interface Archives {
  keys: Set<string>;
  /** For the digest of every row that is in a sound archive, one such archive. */
  holding: Map<string, Archive>;
  unsound: string[];
}

/** Opens archives with `tar` and `zstd`. Every object is fetched on each reading; the same bytes are unpacked once. */
export class ArchiveReader {
  private readonly unpacked = new Map<string, string[]>();

  constructor(
    private readonly db: pg.Pool,
    private readonly objects: Objects,
    private readonly scratch: string,
  ) {}

  /** All that the catalog names. */
  async read(): Promise<Archives> {
    const { rows } = await this.db.query<Archive>(
      "select key, sha256, schema_name as schema, thread_id as thread, generation from coldthread.archives",
    );
    const types = await this.columnTypes();
    const archives: Archives = { keys: new Set(rows.map(({ key }) => key)), holding: new Map(), unsound: [] };
    await pLimit(4).map(rows, async (archive) => {
      const { key, sha256 } = archive;
      try {
        const bytes = await this.objects.read(key);
        if (createHash("sha256").update(bytes).digest("hex") !== sha256) throw new Error("its SHA-256 differs");
        const digests = this.unpacked.get(sha256) ?? (await this.unpack(bytes, types));
        this.unpacked.set(sha256, digests);
        for (const digest of digests) archives.holding.set(digest, archive);
      } catch (error) {
        archives.unsound.push(`${key}: ${(error as Error).message}`);
      }
    });
    return archives;
  }

  private async unpack(bytes: Uint8Array, types: Map<string, number[]>): Promise<string[]> {
    const cwd = mkdtempSync(join(this.scratch, "archive-"));
    try {
      writeFileSync(join(cwd, "archive"), bytes);
      await promisify(execFile)("tar", ["--use-compress-program=zstd", "-xf", "archive"], { cwd });
      return TABLES.filter((table) => existsSync(join(cwd, table))).flatMap((table) =>
        readdirSync(join(cwd, table)).flatMap((member) =>
          rowDigests(readFileSync(join(cwd, table, member)), types.get(table) ?? []),
        ),
      );
    } finally {
      rmSync(cwd, { recursive: true });
    }
  }

  private async columnTypes(): Promise<Map<string, number[]>> {
    const { rows } = await this.db.query<{ name: string; types: number[] }>(
      `select attrelid::regclass::text as name, array_agg(atttypid::int order by attnum) as types
        from pg_attribute where attrelid = any($1::regclass[]) and attnum > 0 group by 1`,
      [TABLES],
    );
    return new Map(rows.map(({ name, types }) => [name, types]));
  }
}
