// An extract's folder. Its files never change: a commit replaces whole parts, by renaming a new `extract.json` into
// place. Whatever a kill interrupts, `settle` then makes the files match that list. No state has an id or a label.

import { createHash, randomUUID } from "node:crypto";
import { mkdir, open, readdir, readFile, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { groupBy } from "../base/collections.js";
import { ColdthreadError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ThreadName } from "../catalog/journal.js";
import { threadNameKey } from "../core/find-threads.js";
import { Directories, nullIfMissing } from "../store/folder-disk.js";
import { decodeTable, FORMATS } from "./formats.js";
import { addCounts, PartBuilder, partName, type RowCounts, tableFile } from "./part.js";
import type { ExtractedThread, ThreadVersion } from "./read.js";
import { COLUMNS, type Row, TABLES, type Table } from "./tables.js";

const STATE_FILE = "extract.json";
/** Has each part's list of threads, and files that are not yet committed. Engines pass over a name with a dot. */
const OWN_FOLDER = ".extract";
/** An extract has conversations, so only the user who made it may read it. */
export const PRIVATE_FOLDER = { recursive: true, mode: 0o700 } as const;
const PRIVATE_FILE = 0o600;
/** A part's files: one for each table, and the `ThreadVersion` of each row of `threads`. */
const FILES = [...TABLES, "versions"] as const;
type PartFile = (typeof FILES)[number];
/** With any id: `rm -r folder/*` leaves these behind, and the next run then begins a new extract. */
const STAGED_FILE = new RegExp(`^part-\\d{6,}-[0-9a-f]{8}\\.(${FILES.join("|")})$`);
/** A commit takes longer the more parts there are, so a large extract commits this share of them at once. */
const SHARE_PER_COMMIT = 0.02;

const count = z.int().min(0);
const partSchema = z.object({
  number: count,
  fill: z.number(),
  bytes: count,
  counts: z.object({ threads: count, messages: count, toolCalls: count, incomplete: count }),
  sha256: z.record(z.enum(FILES), z.string()),
});
const stateSchema = z.object({
  kind: z.literal("coldthread-extract"),
  version: z.literal(1),
  id: z.uuid(),
  format: z.enum(FORMATS),
  /** Keyed hashes, which tell a run whether it is on the same catalog and was asked for the same. */
  catalog: z.string(),
  selection: z.string(),
  /** Null from the start of a run until it has finished. */
  lastRun: z.object({ at: z.string(), failed: count, unlabelled: count }).nullable(),
  nextPart: count,
  parts: z.array(partSchema),
});
export type Part = z.infer<typeof partSchema>;
export type FolderState = z.infer<typeof stateSchema>;

export interface CommitHooks {
  /** Throws if this run may no longer change the folder. */
  requireLock(): Promise<void>;
  /** Called once no file has these threads any more. */
  onRemoved(digests: string[]): Promise<void>;
}

/** Null for a folder that is missing or empty. Throws for one that holds anything but an extract. */
export async function readFolderState(path: string): Promise<FolderState | null> {
  const names = (await readdir(path).catch(nullIfMissing)) ?? [];
  // A first run that was killed may have got no further than its own folder. A new disk has `lost+found`.
  if (names.every((name) => name === OWN_FOLDER || name === "lost+found")) return null;
  const hint = "Give a new or empty folder, or one that `extract` made.";
  if (!names.includes(STATE_FILE)) throw new UsageError(`${quoted(path)} is not empty, and is no extract`, { hint });
  const text = await readFile(join(path, STATE_FILE), "utf8");
  try {
    return stateSchema.parse(JSON.parse(text));
  } catch (cause) {
    const message = `${quoted(join(path, STATE_FILE))} is damaged, or is from a later release or another program`;
    throw new UsageError(message, { hint, cause });
  }
}

export function newFolderState(asked: Pick<FolderState, "format" | "catalog" | "selection">): FolderState {
  return { kind: "coldthread-extract", version: 1, id: randomUUID(), ...asked, lastRun: null, nextPart: 1, parts: [] };
}

export class ExtractFolder {
  /** By digest, the threads of the committed parts. */
  readonly threads = new Map<string, ThreadVersion & { part: number }>();
  /** Whether the journal may name threads that the files no longer have, or never got. */
  journalMayDiffer = false;
  private readonly directories: Directories;
  private building = { builder: new PartBuilder(), versions: [] as ThreadVersion[] };
  /** The next commit adds the staged parts, and drops the taken ones. */
  private staged: { part: Part; versions: ThreadVersion[] }[] = [];
  private taken = new Map<number, string[]>();

  private constructor(
    private readonly path: string,
    private state: FolderState,
    private readonly hooks: CommitHooks,
  ) {
    this.directories = new Directories(path);
  }

  /** Finishes what a killed run left, and drops each part of which a file is missing or altered. */
  static async open(path: string, state: FolderState, hooks: CommitHooks): Promise<ExtractFolder> {
    const folder = new ExtractFolder(path, { ...state, lastRun: null }, hooks);
    await mkdir(join(path, OWN_FOLDER), PRIVATE_FOLDER);
    await folder.save(state.parts);
    const sound: Part[] = [];
    for (const part of state.parts) if (await folder.load(part)) sound.push(part);
    if (sound.length < state.parts.length) await folder.save(sound);
    folder.journalMayDiffer = state.lastRun === null || sound.length < state.parts.length;
    return folder;
  }

  get id(): string {
    return this.state.id;
  }

  get parts(): Part[] {
    return this.state.parts;
  }

  get totals(): RowCounts & { bytes: number } {
    const bytes = this.parts.reduce((sum, part) => sum + part.bytes, 0);
    return { ...addCounts(this.parts.map(({ counts }) => counts)), bytes };
  }

  partsWith(digests: Iterable<string>): Part[] {
    const numbers = new Set([...digests].map((digest) => this.threads.get(digest)?.part));
    return this.parts.filter(({ number }) => numbers.has(number));
  }

  async readNames(part: Part): Promise<(ThreadName & { version: ThreadVersion })[]> {
    const versions = await this.readVersions(part);
    return (await this.readTable(part, "threads")).map((row, index) => ({
      ...nameOf(row),
      version: versions[index] as ThreadVersion,
    }));
  }

  /** The part's threads. The next commit drops the part, so `add` those that are to stay. */
  async take(part: Part): Promise<ExtractedThread[]> {
    const versions = await this.readVersions(part);
    const byThread = async <T extends Table>(table: T): Promise<Map<string, Row<T>[]>> =>
      groupBy(await this.readTable(part, table), (row) => threadNameKey(nameOf(row)));
    const [threads, messages, calls] = [
      await byThread("threads"),
      await byThread("messages"),
      await byThread("tool_calls"),
    ];
    this.taken.set(
      part.number,
      versions.map(({ digest }) => digest),
    );
    return [...threads].map(([key, rows], index) => ({
      ...nameOf(rows[0] as Row<"threads">),
      version: versions[index] as ThreadVersion,
      rows: { threads: rows, messages: messages.get(key) ?? [], tool_calls: calls.get(key) ?? [] },
    }));
  }

  async add({ version, rows }: ExtractedThread): Promise<void> {
    this.building.builder.add(rows);
    this.building.versions.push(version);
    if (this.building.builder.fill >= 1) await this.stage();
  }

  /** Waits for more threads while those that were added would fill fewer parts than `minFill`. */
  async commit(minFill = 0): Promise<void> {
    const scale = Math.max(1, Math.ceil(this.parts.length * SHARE_PER_COMMIT));
    if (this.staged.length + this.building.builder.fill < minFill * scale) return;
    const kept = this.parts.filter(({ number }) => !this.taken.has(number));
    // Engines fail on a pattern that matches no file, so an empty extract has one empty part.
    if (this.building.versions.length > 0 || kept.length + this.staged.length === 0) await this.stage();
    if (this.staged.length + this.taken.size === 0) return;
    await this.save([...kept, ...this.staged.map(({ part }) => part)]);
    const dropped = [...this.taken.values()].flat();
    for (const digest of dropped) this.threads.delete(digest);
    for (const { part, versions } of this.staged) this.remember(part, versions);
    [this.staged, this.taken] = [[], new Map()];
    await this.hooks.onRemoved(dropped.filter((digest) => !this.threads.has(digest)));
  }

  async finish({ failed, unlabelled }: { failed: number; unlabelled: number }): Promise<void> {
    this.state.lastRun = { at: new Date().toISOString(), failed, unlabelled };
    await this.save(this.parts);
  }

  private async stage(): Promise<void> {
    await this.hooks.requireLock();
    const { builder, versions } = this.building;
    this.building = { builder: new PartBuilder(), versions: [] };
    const sha256 = { threads: "", messages: "", tool_calls: "", versions: "" };
    const part = { number: this.state.nextPart++, fill: builder.fill, bytes: 0, counts: builder.counts(), sha256 };
    for (const file of FILES) {
      const content = file === "versions" ? JSON.stringify(versions) : builder.encode(this.state.format, file);
      await writeDurably(join(this.path, this.stagedFile(part, file)), content);
      sha256[file] = checksum(content);
      if (file !== "versions") part.bytes += content.length;
    }
    this.staged.push({ part, versions });
  }

  private async save(parts: Part[]): Promise<void> {
    await this.hooks.requireLock();
    this.state = { ...this.state, parts };
    const draft = join(this.path, OWN_FOLDER, STATE_FILE);
    await writeDurably(draft, `${JSON.stringify({ ...this.state, columns: COLUMNS }, null, 2)}\n`);
    await this.directories.sync(join(this.path, OWN_FOLDER));
    await rename(draft, join(this.path, STATE_FILE));
    await this.directories.sync(this.path);
    await this.settle();
  }

  /** Deletes the parts that are not listed, and only then moves in those that are, so that no row is ever there twice. */
  private async settle(): Promise<void> {
    const places = new Map(
      this.parts.flatMap((part) =>
        FILES.map((file) => [this.stagedFile(part, file), this.placeOf(part, file)] as const),
      ),
    );
    const wanted = new Set([...places].flat());
    const present: string[] = [];
    for (const folder of [...TABLES, OWN_FOLDER] as const) {
      await mkdir(join(this.path, folder), PRIVATE_FOLDER);
      for (const name of await readdir(join(this.path, folder)))
        if (this.isOwnFile(folder, name)) present.push(`${folder}/${name}`);
    }
    for (const name of present) if (!wanted.has(name)) await rm(join(this.path, name));
    for (const name of present) {
      const place = places.get(name) ?? name;
      if (place !== name) await rename(join(this.path, name), join(this.path, place));
    }
    for (const folder of [...TABLES, OWN_FOLDER]) await this.directories.sync(join(this.path, folder));
  }

  private placeOf(part: Part, file: PartFile): string {
    return file === "versions" ? this.stagedFile(part, file) : tableFile(this.state, file, part.number);
  }

  private stagedFile({ number }: Part, file: PartFile): string {
    return `${OWN_FOLDER}/${partName(this.id, number)}.${file}`;
  }

  /** No other file is ever deleted. */
  private isOwnFile(folder: Table | typeof OWN_FOLDER, name: string): boolean {
    if (folder === OWN_FOLDER) return STAGED_FILE.test(name);
    return `${folder}/${name}` === tableFile(this.state, folder, Number(name.split("-")[1]));
  }

  /** Returns whether the part is sound. */
  private async load(part: Part): Promise<boolean> {
    for (const file of FILES) if (!(await this.readIfSound(part, file))) return false;
    this.remember(part, await this.readVersions(part));
    return true;
  }

  private remember(part: Part, versions: ThreadVersion[]): void {
    for (const version of versions) this.threads.set(version.digest, { ...version, part: part.number });
  }

  private async readVersions(part: Part): Promise<ThreadVersion[]> {
    return JSON.parse((await this.read(part, "versions")).toString());
  }

  private async readTable<T extends Table>(part: Part, table: T): Promise<Row<T>[]> {
    return decodeTable(this.state.format, table, await this.read(part, table));
  }

  private async read(part: Part, file: PartFile): Promise<Buffer> {
    const content = await this.readIfSound(part, file);
    if (content) return content;
    throw new ColdthreadError(`${quoted(join(this.path, this.placeOf(part, file)))} was changed during the extract`, {
      hint: "Run it again.",
    });
  }

  private async readIfSound(part: Part, file: PartFile): Promise<Buffer | null> {
    const content = await readFile(join(this.path, this.placeOf(part, file))).catch(nullIfMissing);
    return content && checksum(content) === part.sha256[file] ? content : null;
  }
}

function nameOf(row: { schema: string; thread_id: string }): ThreadName {
  return { schema: row.schema, threadId: row.thread_id };
}

function checksum(content: Buffer | string): string {
  return createHash("sha256").update(content).digest("hex");
}

async function writeDurably(path: string, content: Buffer | string): Promise<void> {
  const file = await open(path, "w", PRIVATE_FILE);
  try {
    await file.writeFile(content);
    await file.sync();
  } finally {
    await file.close();
  }
}
