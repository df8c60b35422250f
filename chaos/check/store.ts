// Reads a store by docs/format.md alone, with `tar`, `zstd` and age's own library.

import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { Decrypter } from "age-encryption";
import pLimit from "p-limit";
import { rowDigests } from "./copy-file.js";
import { TABLES } from "./ledger.js";
import type { Objects } from "./objects.js";
import { numbersIn } from "./tags.js";

export interface Archive {
  key: string;
  /** Of the object as it is stored. */
  sha256: string;
  schema: string;
  threadId: string;
  generation: number;
  /** Of its rows. */
  digests: string[];
  /** The numbers of the messages in it. */
  said: number[];
  /** Which of the keys opened it, or -1 if it is plain. */
  identity: number;
}

export interface JournalEntry {
  at: string;
  actor: string;
  action: string;
  case: string | null;
  thread: string | null;
  details: object;
}

/** Objects by key. */
export type Contents = Map<string, Buffer>;

const AGE = "age-encryption.org/v1";
const UNPACK = `for file in *.zst; do (mkdir $file.d && zstd -dq $file -o $file.tar && tar -xf $file.tar -C $file.d) \
  || rm -r $file.d; done`;

/** An object is fetched again only if it has changed, and the same bytes are unpacked once. */
export class StoreReader {
  private readonly fetched = new Map<string, Buffer>();
  private readonly unpacked = new WeakMap<Buffer, Archive | null>();

  constructor(
    readonly objects: Objects,
    private readonly columnTypes: Map<string, number[]>,
    /** Every age key that the store has had, the oldest first. */
    private readonly identities: string[],
    private readonly scratch: string,
  ) {}

  async contents(): Promise<Contents> {
    const contents: Contents = new Map();
    await pLimit(8).map(await this.objects.list(), async ([key, version]) => {
      const bytes = this.fetched.get(`${key} ${version}`) ?? (await this.objects.read(key));
      if (!bytes) return;
      this.fetched.set(`${key} ${version}`, bytes);
      contents.set(key, bytes);
    });
    return contents;
  }

  /** Whatever holds an archive or a part of one, by key. Null for one that does not unpack. */
  async archivesIn(contents: Contents): Promise<Map<string, Archive | null>> {
    const found = [...contents].filter(([key, bytes]) => mayBeArchive(key, bytes));
    await this.unpack(found.filter(([, bytes]) => !this.unpacked.has(bytes)));
    return new Map(found.map(([key, bytes]) => [key, this.unpacked.get(bytes) ?? null]));
  }

  /** Throws unless the copies form one chain. */
  async journalIn(contents: Contents): Promise<JournalEntry[]> {
    const entries: JournalEntry[] = [];
    let prev = "0".repeat(64);
    for (const [key, bytes] of [...contents].filter(([key]) => /^journal\/chain\/.*\.jsonl$/.test(key)).sort()) {
      for (const line of (await this.decrypt(bytes)).plain.toString().trimEnd().split("\n")) {
        const entry = JSON.parse(line);
        const follows = entry.seq === entries.push(entry) && entry.prev === prev;
        prev = sha256(line.replace(`"hash":"${entry.hash}",`, ""));
        if (!follows || prev !== entry.hash) throw new Error(`its chain breaks at entry ${entry.seq}, in ${key}`);
      }
    }
    return entries;
  }

  private async decrypt(bytes: Buffer): Promise<{ plain: Buffer; identity: number }> {
    if (!isEncrypted(bytes)) return { plain: bytes, identity: -1 };
    for (const [identity, text] of [...this.identities.entries()].reverse()) {
      const decrypter = new Decrypter();
      decrypter.addIdentity(text);
      const plain = await decrypter.decrypt(bytes).catch(() => undefined);
      if (plain) return { plain: Buffer.from(plain), identity };
    }
    return { plain: Buffer.alloc(0), identity: -1 };
  }

  private async unpack(objects: [string, Buffer][]): Promise<void> {
    if (objects.length === 0) return;
    const cwd = mkdtempSync(join(this.scratch, "archives-"));
    try {
      const opened = await Promise.all(objects.map(([, bytes]) => this.decrypt(bytes)));
      for (const [at, { plain }] of opened.entries()) writeFileSync(join(cwd, `${at}.zst`), plain);
      await promisify(execFile)("sh", ["-c", UNPACK], { cwd });
      for (const [at, [key, bytes]] of objects.entries()) {
        const folder = join(cwd, `${at}.zst.d`);
        const stored = { key, sha256: sha256(bytes), identity: opened[at]?.identity ?? -1 };
        this.unpacked.set(bytes, existsSync(join(folder, "header.json")) ? { ...stored, ...this.read(folder) } : null);
      }
    } finally {
      rmSync(cwd, { recursive: true });
    }
  }

  private read(folder: string): Omit<Archive, "key" | "sha256" | "identity"> {
    const { schema, threadId, generation } = JSON.parse(readFileSync(join(folder, "header.json"), "utf8"));
    const members = TABLES.filter((table) => existsSync(join(folder, table))).flatMap((table) =>
      readdirSync(join(folder, table)).map((name) => ({ table, file: readFileSync(join(folder, table, name)) })),
    );
    return {
      ...{ schema, threadId, generation },
      digests: members.flatMap(({ table, file }) => rowDigests(file, this.columnTypes.get(`${schema}.${table}`) ?? [])),
      said: members.flatMap(({ file }) => numbersIn(file.toString("latin1"))),
    };
  }
}

/** How the store and the journal name a thread. */
export function digestsIn(contents: Contents): (schema: string, threadId: string) => string {
  const salt = Buffer.from(JSON.parse(`${contents.get("coldthread.json")}`).salt, "hex");
  return (schema, threadId) => sha256(Buffer.concat([salt, Buffer.from(`${schema}\0${threadId}`)]));
}

/** A temporary file's name does not say what it was to become. */
function mayBeArchive(key: string, bytes: Buffer): boolean {
  if (/\.tar\.zst(\.age)?$/.test(key)) return true;
  const isRecord = /^(journal|holds|erasures)\/|\.json$|\.labels-\w+$/.test(key);
  return !isRecord && (isEncrypted(bytes) || bytes.toString("hex", 0, 4) === "28b52ffd");
}

function isEncrypted(bytes: Buffer): boolean {
  return bytes.toString("latin1", 0, AGE.length) === AGE;
}

function sha256(bytes: Buffer | string): string {
  return createHash("sha256").update(bytes).digest("hex");
}
