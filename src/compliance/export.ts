import { type KeyObject, randomUUID } from "node:crypto";
import type { BatchJob } from "../archive/batch.js";
import { snapshotThreads } from "../archive/snapshot.js";
import { ColdthreadError, DamagedError, fromProblem, NotFoundError, NotReadyError, toProblem } from "../base/errors.js";
import { counted, quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { readStoreIdentity } from "../catalog/control.js";
import { readErasedThrough } from "../catalog/erasures.js";
import { appendJournal } from "../catalog/journal.js";
import { canonicalJson, readChainHead, type SealedEntry } from "../catalog/journal-chain.js";
import { lockThread } from "../catalog/locks.js";
import { catalogVersion } from "../catalog/migrate.js";
import type { TableRows } from "../checkpoints/copy-out.js";
import type { Layout } from "../checkpoints/layout.js";
import { type Context, inSchema } from "../core/context.js";
import { rulesOf } from "../core/decide-threads.js";
import { idsBySchema, openSource, type ThreadSource, threadsWithContent } from "../core/find-threads.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal, recordReason, sealJournal } from "../core/journal.js";
import { stopsEveryThread, type Watch } from "../core/outcomes.js";
import { refuseIfRebuilding, requireStoreIdentity } from "../core/ownership.js";
import { markIfDamaged, startThaw } from "../core/read-archive.js";
import { openThreadJournals } from "../core/read-journal.js";
import {
  checkSelection,
  openSources,
  type ResolvedThreads,
  requireSelection,
  resolveThreads,
  type Selection,
  type UnlabelledCount,
} from "../core/select.js";
import { databaseTime, type Sql } from "../db/database.js";
import { withMaskedFilter } from "../encodings/credentials.js";
import { writeArchive } from "../format/archive.js";
import { buildReplay } from "../replay/build.js";
import { readRowsAndArchives } from "../replay/read-thread.js";
import { renderHtml } from "../replay/render-html.js";
import { renderTranscript } from "../replay/render-text.js";
import {
  MAX_IDS_IN_ONE_RECORD,
  MAX_THREADS_IN_ONE_RECORD,
  requireFewIds,
  requireFewThreads,
} from "../settings/id-limits.js";
import { threadDigest } from "../store/layout.js";
import {
  type BundleSink,
  BundleWriter,
  MANIFEST_FILE,
  type Manifest,
  README_FILE,
  renderReadme,
  threadFolder,
} from "./bundle.js";
import { hashPublicKey } from "./signing-keys.js";

export interface ExportRequest extends Selection {
  /** For the journal. */
  reason?: string | undefined;
  /** A private Ed25519 key. */
  signingKey?: KeyObject | undefined;
}

export interface ExportReport extends UnlabelledCount {
  bundle: string;
  exported: number;
  /** Of those, the ones whose transcript says that something could not be read. */
  incomplete: number;
  failed: number;
  failures: Manifest["omitted"];
  files: number;
  bytes: number;
  /** Of `SHA256SUMS`. The journal has it too. */
  sha256: string;
  signer: string | null;
}

/** A thread as it stood at one moment. Its archives have been read whole and checked. */
export interface ThreadExport {
  threadId: string;
  readAt: Date;
  archives: ArchiveRecord[];
  /** Its live rows as an archive file. */
  live: Buffer | null;
  html: string;
  text: string;
  complete: boolean;
}

/** Large enough for zstd's widest window, so that a long thread's states compress against their earlier versions. */
const SIZE_HINT = 8 << 20;

/**
 * Writes an evidence bundle of live and archived threads, one at a time. A thread that cannot be read is left out, and
 * the bundle says so. If this throws, the sink has been aborted.
 */
export async function exportBundle(
  context: Context,
  request: ExportRequest,
  sink: BundleSink,
  options: Watch = {},
): Promise<ExportReport> {
  try {
    const report = await writeBundle(context, request, new BundleWriter(sink), options);
    await sink.finish();
    return report;
  } catch (error) {
    try {
      await sink.abort();
    } catch (abortError) {
      // Only the code is logged, since the message may have a path with a thread's id in it.
      const { code } = abortError as NodeJS.ErrnoException;
      context.log.warn({ error: code }, "The files of the failed export could not all be removed");
    }
    throw error;
  }
}

async function writeBundle(
  context: Context,
  request: ExportRequest,
  writer: BundleWriter,
  { onProgress, signal }: Watch,
): Promise<ExportReport> {
  const { db, author, settings } = context;
  requireFewIds(request.threadIds?.length, { what: "An export", limit: MAX_IDS_IN_ONE_RECORD });
  const selection = checkSelection(request);
  const { threads: chosen, unlabelled } = await chooseThreadsToExport(context, selection);
  requireFewThreads(chosen.length, "An export", MAX_THREADS_IN_ONE_RECORD);
  await recordReason(context, "export", request.reason, selection.threadIds && chosen);
  const { salt } = await requireStoreIdentity(context);
  const sources = new Map((await openSources(context, selection)).map((source) => [source.schema, source]));
  const journalOf = await openThreadJournals(
    context,
    chosen.map(({ schema, threadId }) => threadDigest(salt, schema, threadId)),
  );
  const bundle = randomUUID();
  const threads: Manifest["threads"] = [];
  const omitted: Manifest["omitted"] = [];

  for (const [done, { schema, threadId }] of chosen.entries()) {
    const source = sources.get(schema) ?? (await openSource(context, schema));
    if (signal?.aborted) throw new ColdthreadError("The export was stopped, so there is no bundle");
    onProgress?.({ done, total: chosen.length, bytes: writer.bytes });
    const digest = threadDigest(salt, source.schema, threadId);
    let threadExport: ThreadExport;
    try {
      const erasedThrough = (await readErasedThrough(db, [digest]))(digest);
      do threadExport = await readThreadExport(context, source, salt, threadId);
      while (!(await recordExport(inSchema(context, schema), threadExport, { digest, erasedThrough, bundle })));
    } catch (error) {
      if (await stopsEveryThread(context, error)) throw error;
      omitted.push({ schema, threadId, ...toProblem(error) });
      continue;
    }
    const folder = threadFolder(threads.length + 1, threadId);
    const archives = await addThread(context, writer, folder, threadExport, await journalOf(digest));
    threads.push({
      schema,
      threadId,
      digest,
      folder,
      readAt: threadExport.readAt,
      complete: threadExport.complete,
      archives,
    });
  }
  if (omitted[0] && threads.length === 0) throw fromProblem(omitted[0]);

  const signer = request.signingKey ? hashPublicKey(request.signingKey) : null;
  const manifest: Manifest = {
    ...{ format: "coldthread-bundle", version: 1, bundle, createdAt: new Date().toISOString() },
    ...{ actor: author.actor, case: author.case ?? null, schema: threads[0]?.schema ?? settings.schema, signer },
    ...{ selection: { ...withMaskedFilter(selection), schema: undefined, schemas: [...sources.keys()] }, unlabelled },
    ...{
      journalHead: await readChainHead(db),
      threads,
      omitted: omitted.map(({ cliMessage: _, ...problem }) => problem),
    },
  };
  await writer.addWhole(MANIFEST_FILE, `${JSON.stringify(manifest, null, 2)}\n`);
  await writer.addWhole(README_FILE, renderReadme(manifest));
  const sha256 = await writer.close(request.signingKey);
  const counts = { exported: threads.length, failed: omitted.length };
  await appendJournal(db, author, [{ action: "bundle", details: { bundle, sha256, signer, ...counts } }]);
  await publishJournal(context).catch((error: unknown) => {
    context.log.warn(
      { error: toProblem(error).message },
      "The export is in the journal, but not yet in the store's copy",
    );
  });
  const incomplete = threads.filter(({ complete }) => !complete).length;
  return {
    bundle,
    ...counts,
    unlabelled,
    incomplete,
    failures: omitted,
    files: writer.files,
    bytes: writer.bytes,
    sha256,
    signer,
  };
}

async function chooseThreadsToExport(context: Context, selection: Selection): Promise<ResolvedThreads> {
  const { db } = context;
  if (!selection.threadIds?.length && !selection.since && !selection.until)
    requireSelection({ where: selection.where });
  // Every export must be journalled, so this sets up the catalog if there is none.
  if ((await catalogVersion(db)) === 0 || !(await readStoreIdentity(db))) await claimStore(context);
  await requireCatalog(context);
  await refuseIfRebuilding(db);
  const chosen = await resolveThreads(context, selection);
  const hint = "Nothing was exported. Run `coldthread threads` to find the threads.";
  const absent = [...chosen.unknown];
  for (const [schema, threadIds] of selection.threadIds ? idsBySchema(chosen.threads) : []) {
    const source = await openSource(context, schema);
    const present = await db.transaction((tx) => threadsWithContent(tx, source, threadIds));
    for (const threadId of threadIds) if (!present.has(threadId)) absent.push({ schema, threadId });
  }
  if (absent[0]) {
    const more = absent.length > 1 ? `, nor ${absent.length - 1} more of those named` : "";
    throw new NotFoundError(
      `There is no thread ${quoted(absent[0].threadId)} in schema ${quoted(absent[0].schema)}, live or archived${more}`,
      { hint },
    );
  }
  if (chosen.threads.length > 0) return chosen;
  const unlabelledNote =
    chosen.unlabelled > 0 ? `, but ${counted(chosen.unlabelled, "thread")} without the label could not be judged` : "";
  throw new NotFoundError(`No thread, live or archived, matches${unlabelledNote}`, { hint });
}

export async function readThreadExport(
  context: Context,
  source: ThreadSource,
  salt: string,
  threadId: string,
): Promise<ThreadExport> {
  const { db, settings } = context;
  const { schema } = source;
  const readAt = await databaseTime(db);
  let live: Buffer | null = null;
  const { rows, archives } = await readRowsAndArchives(context, source, threadId, async (tx, layout, liveRows) => {
    live = await packLiveRows(context, tx, layout, salt, threadId, liveRows);
  }).catch(async (error: unknown) => {
    throw error instanceof NotReadyError ? await startThaw(context, await readArchives(db, schema, [threadId])) : error;
  });
  if (rows.generations.has("live") && !live) throw new Error("The live rows of an exported thread were not packed");
  if (rows.generations.size === 0) throw new NotFoundError(`Thread ${quoted(threadId)} was deleted during the export`);
  const replay = buildReplay(rows, { schema, threadId, aesKey: settings.langgraphAesKey });
  const transcripts = { html: renderHtml(replay), text: renderTranscript(replay), complete: replay.complete };
  return { threadId, readAt, archives, live, ...transcripts };
}

/** The file that `archive --keep-rows` would store now, but never encrypted, and whatever the policy says. */
async function packLiveRows(
  { settings }: Context,
  sql: Sql,
  layout: Layout,
  salt: string,
  threadId: string,
  liveRows: AsyncIterable<TableRows>,
): Promise<Buffer | null> {
  const job: BatchJob = {
    ...{ mode: "copy", schema: layout.schema, threadIds: [threadId], bytes: SIZE_HINT },
    ...{ rules: rulesOf(settings), choice: { olderThan: 0, include: "all" } },
  };
  const [snapshot] = (await snapshotThreads(sql, layout, job, salt)).snapshots;
  if (!snapshot) return null;
  const chunks: Uint8Array[] = [];
  await writeArchive(snapshot.header, liveRows, async (chunk) => void chunks.push(chunk), SIZE_HINT);
  return Buffer.concat(chunks);
}

/**
 * Journals the export before any of the thread is written out. It takes the thread's lock, so that an erasure either
 * counts this export or prevents it, and so that no sweep supersedes an archive that is to be copied. Returns false if
 * one has gone since it was read.
 */
async function recordExport(
  context: Context,
  { threadId, archives, live }: ThreadExport,
  { digest, erasedThrough, bundle }: { digest: string; erasedThrough: number; bundle: string },
): Promise<boolean> {
  const { db, author, settings } = context;
  const thread = { schema: settings.schema, threadId };
  const generations = [...archives.map(({ generation }) => generation), ...(live ? ["live"] : [])];
  const recorded = await db.transaction(
    async (tx) => {
      await lockThread(tx, thread.schema, threadId);
      if ((await readErasedThrough(tx, [digest]))(digest) !== erasedThrough) {
        throw new NotFoundError(`Thread ${quoted(threadId)} was erased during the export`);
      }
      const keys = (await readArchives(tx, thread.schema, [threadId])).map(({ key }) => key);
      if (archives.some(({ key }) => !keys.includes(key))) return false;
      await appendJournal(tx, author, [{ action: "export", thread, details: { bundle, generations } }]);
      return true;
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
  await sealJournal(context);
  return recorded;
}

/** Adds the thread's folder to the bundle. Returns the names of its archive files, oldest first. */
export async function addThread(
  context: Context,
  writer: BundleWriter,
  folder: string,
  { archives, live, html, text }: ThreadExport,
  journal: SealedEntry[],
): Promise<string[]> {
  const names: string[] = [];
  for (const archive of archives) {
    const name = `generation-${archive.generation}.tar.zst${archive.key.endsWith(".age") ? ".age" : ""}`;
    await addStoredArchive(context, writer, `${folder}/${name}`, archive).catch(async (error: unknown) => {
      if (error instanceof DamagedError) await markIfDamaged(context, archive, error);
      throw error;
    });
    names.push(name);
  }
  if (live) {
    await writer.addWhole(`${folder}/live.tar.zst`, live);
    names.push("live.tar.zst");
  }
  await writer.addWhole(`${folder}/transcript.html`, html);
  await writer.addWhole(`${folder}/transcript.txt`, text);
  const lines = journal.map((entry) => `${canonicalJson(entry)}\n`);
  await writer.addWhole(`${folder}/journal.jsonl`, lines.join(""));
  return names;
}

/** Copies the archive byte for byte, so that its SHA-256 is the one in the journal. */
async function addStoredArchive(
  context: Context,
  writer: BundleWriter,
  name: string,
  archive: ArchiveRecord,
): Promise<void> {
  const changed = new DamagedError(`${archive.key} changed or went away during the export`, {
    hint: "Run `coldthread verify`, then export again.",
  });
  async function* body(): AsyncGenerator<Uint8Array> {
    let left = archive.storedBytes;
    for await (const chunk of (await (await context.store()).download(archive))?.body ?? []) {
      left -= chunk.length;
      if (left < 0) break;
      yield chunk;
    }
    if (left !== 0) throw changed;
  }
  if ((await writer.add(name, archive.storedBytes, body())) !== archive.sha256) throw changed;
}
