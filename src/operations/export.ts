import { type KeyObject, randomUUID } from "node:crypto";
import { readBinding } from "../catalog/binding.js";
import { readTombstones } from "../catalog/erasures.js";
import { appendJournal } from "../catalog/journal.js";
import { readHead } from "../catalog/journal-chain.js";
import { lockThread } from "../catalog/locks.js";
import { catalogVersion } from "../catalog/migrate.js";
import type { Sql } from "../db/sql.js";
import { ColdthreadError, fromProblem, NotFoundError, toProblem } from "../errors.js";
import { threadDigest } from "../store/object-names.js";
import { counted, quoted } from "../text.js";
import type { Context } from "./context.js";
import { inSchema } from "./context.js";
import { addThread } from "./evidence/add-thread.js";
import { BundleWriter } from "./evidence/bundle-writer.js";
import { type Evidence, gatherEvidence } from "./evidence/gather.js";
import { fingerprintOf } from "./evidence/keys.js";
import { MANIFEST, type Manifest, README, threadFolder } from "./evidence/layout.js";
import { readmeOf } from "./evidence/readme.js";
import type { BundleSink } from "./evidence/sink.js";
import { claimStore, requireCatalog } from "./init.js";
import { recordReason } from "./journal/grounds.js";
import { publishJournal, sealJournal } from "./journal/publish.js";
import { openSource } from "./reading/source.js";
import { stopsEveryThread } from "./results/outage.js";
import type { Watch } from "./results/outcomes.js";
import type { Chosen } from "./selection/choose.js";
import { chooseThreads } from "./selection/choose.js";
import { bySchema, hasContent } from "./selection/ids.js";
import type { LabelCoverage, Selection } from "./selection/select.js";
import { checkSelection, openSources, requireSelection } from "./selection/select.js";
import { refuseIfRebuilding, storeIdentity } from "./storage/ownership.js";

export interface ExportRequest extends Selection {
  /** For the journal. */
  reason?: string | undefined;
  /** A private Ed25519 key. */
  signingKey?: KeyObject | undefined;
}

export interface ExportReport extends LabelCoverage {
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

/**
 * Writes an evidence bundle of live and archived threads, one at a time. A thread that cannot be read is left out, and
 * the bundle says so. If this throws, the sink has been aborted.
 */
export async function exportBundle(
  context: Context,
  request: ExportRequest,
  sink: BundleSink,
  watch: Watch = {},
): Promise<ExportReport> {
  try {
    const report = await writeBundle(context, request, new BundleWriter(sink), watch);
    await sink.finish();
    return report;
  } catch (error) {
    await sink.abort();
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
  const selection = checkSelection(request);
  const { threads: chosen, unlabelled } = await threadsToExport(context, selection);
  await recordReason(context, "export", request.reason, selection.threadIds && chosen);
  const { salt } = await storeIdentity(context);
  const sources = new Map((await openSources(context, selection)).map((source) => [source.schema, source]));
  const bundle = randomUUID();
  const threads: Manifest["threads"] = [];
  const omitted: Manifest["omitted"] = [];

  for (const [done, { schema, threadId }] of chosen.entries()) {
    const source = sources.get(schema) ?? (await openSource(context, schema));
    if (signal?.aborted) throw new ColdthreadError("The export was stopped, so there is no bundle");
    onProgress?.({ done, total: chosen.length, bytes: writer.bytes });
    const digest = threadDigest(salt, source.schema, threadId);
    let evidence: Evidence;
    try {
      const erasure = await lastErasure(db, digest);
      evidence = await gatherEvidence(context, source, salt, threadId);
      await recordExport(inSchema(context, schema), evidence, { digest, erasure, bundle });
    } catch (error) {
      if (await stopsEveryThread(context, error)) throw error;
      omitted.push({ schema, threadId, ...toProblem(error) });
      continue;
    }
    const folder = threadFolder(threads.length + 1, threadId);
    const archives = await addThread(context, writer, folder, evidence, digest);
    threads.push({ schema, threadId, digest, folder, readAt: evidence.readAt, complete: evidence.complete, archives });
  }
  if (omitted[0] && threads.length === 0) throw fromProblem(omitted[0]);

  const signer = request.signingKey ? fingerprintOf(request.signingKey) : null;
  const manifest: Manifest = {
    ...{ format: "coldthread-bundle", version: 1, bundle, createdAt: new Date().toISOString() },
    ...{ actor: author.actor, case: author.case ?? null, schema: threads[0]?.schema ?? settings.schema, signer },
    ...{ selection: { ...selection, schema: undefined, schemas: [...sources.keys()] }, unlabelled },
    ...{ journalHead: await readHead(db), threads, omitted: omitted.map(({ cliMessage: _, ...problem }) => problem) },
  };
  await writer.addWhole(MANIFEST, `${JSON.stringify(manifest, null, 2)}\n`);
  await writer.addWhole(README, readmeOf(manifest));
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

async function threadsToExport(context: Context, selection: Selection): Promise<Chosen> {
  const { db } = context;
  if (!selection.threadIds?.length && !selection.since && !selection.until)
    requireSelection({ where: selection.where });
  // A reading that cannot be put on record is not made.
  if ((await catalogVersion(db)) === 0 || !(await readBinding(db))) await claimStore(context);
  await requireCatalog(context);
  await refuseIfRebuilding(db);
  const chosen = await chooseThreads(context, selection);
  const hint = "Nothing was exported. Run `coldthread threads` to find the threads.";
  const absent = [...chosen.unknown];
  for (const [schema, threadIds] of selection.threadIds ? bySchema(chosen.threads) : []) {
    const source = await openSource(context, schema);
    const present = await db.transaction((tx) => hasContent(tx, source, threadIds));
    absent.push(...threadIds.filter((id) => !present.has(id)).map((threadId) => ({ schema, threadId })));
  }
  if (absent[0]) {
    const more = absent.length > 1 ? `, nor ${absent.length - 1} more of those named` : "";
    throw new NotFoundError(
      `There is no thread ${quoted(absent[0].threadId)} in schema ${quoted(absent[0].schema)}, live or archived${more}`,
      { hint },
    );
  }
  if (chosen.threads.length > 0) return chosen;
  const doubt =
    chosen.unlabelled > 0 ? `, but ${counted(chosen.unlabelled, "thread")} without the label could not be judged` : "";
  throw new NotFoundError(`No thread, live or archived, matches${doubt}`, { hint });
}

/** Before any of the thread is written out, and under its lock: an erasure either counts this export or prevents it. */
async function recordExport(
  context: Context,
  { threadId, archives, live }: Evidence,
  { digest, erasure, bundle }: { digest: string; erasure: number; bundle: string },
): Promise<void> {
  const { db, author, settings } = context;
  const thread = { schema: settings.schema, threadId };
  const generations = [...archives.map(({ generation }) => generation), ...(live ? ["live"] : [])];
  await db.transaction(
    async (tx) => {
      await lockThread(tx, thread.schema, threadId);
      if ((await lastErasure(tx, digest)) !== erasure) {
        throw new NotFoundError(`Thread ${quoted(threadId)} was erased during the export`);
      }
      await appendJournal(tx, author, [{ action: "export", thread, details: { bundle, generations } }]);
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
  await sealJournal(context);
}

/** A number that each erasure of the thread raises. */
async function lastErasure(sql: Sql, digest: string): Promise<number> {
  return (await readTombstones(sql, [digest])).get(digest)?.throughGeneration ?? 0;
}
