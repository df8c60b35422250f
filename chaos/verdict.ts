// Ends a round: has the product finish its work with no faults, and runs the check before, between and after.

import { join } from "node:path";
import type { Context } from "../src/index.js";
import { findTool } from "../test/support/tools.js";
import { Events } from "./check/events.js";
import { type Entry, readLedger, readLiveRows } from "./check/ledger.js";
import {
  checkDroppedUploads,
  checkErased,
  checkHolds,
  checkJournal,
  checkRestored,
  checkRows,
  checkTurns,
  type Holdings,
  nameOf,
  soundArchives,
} from "./check/promises.js";
import { digestsIn } from "./check/store.js";
import type { Crew } from "./crew.js";
import { SCHEMAS, type Site } from "./site.js";

/** Of the archives that `restore --all` has no reason to read. */
const GENERATIONS_RESTORED = 12;

interface Audit extends Holdings {
  events: Events;
  gone: Map<Entry, string>;
}

/** Checks a site as the faults left it, then sweeps it empty and checks again, then restores it and checks again. */
export async function judge(crew: Crew): Promise<void> {
  const { site, operators } = crew;
  const { product, findings } = site;
  // All that the round stored is then read with a retired key, or was plain.
  await site.addKey();
  // With the usual limits: the faults are over, and a slow machine should not pass for one.
  const context = site.connect({ COLDTHREAD_CONFIG: join(site.folder, "calm.yaml") });
  const afterFaults = await audit(site, context, "after the faults");
  checkErased(afterFaults.events, afterFaults, findings, false);
  await checkHoldsStand(site, context);
  countWork(site, afterFaults.events);

  // A day passes, after which clean-up may remove what dead processes left.
  await site.admin.query("update coldthread.intents set expires_at = now() - interval '2 days'");
  await site.objects.ageUnfinished?.();
  // A copy that a broken-off `reclaim` left would keep every erasure pending.
  if (findTool("pg_repack")) await operators.reclaim(0);
  await operators.releaseAll(context);
  await finishErasures(crew, context, afterFaults.events);
  const sweep = await product.archive(context, { olderThan: 0, include: "all", remove: "whole" });
  expectSuccess(site, "the last sweep", [...sweep.failures, ...(sweep.error ? [sweep.error] : [])]);
  const swept = await audit(site, context, "after the last sweep");
  const { events, gone, listed, stored } = swept;
  const kept = events.owed.filter(({ digest, thread }) => swept.live.digests.has(digest) && !isDamaged(site, thread));
  findings.violated("rows", "rows outlived the last sweep", kept.map(nameOf));
  const strays = [...stored.keys(), ...(await site.objects.unfinishedUploads())].filter(
    (key) => !listed.some((archive) => archive.key === key),
  );
  findings.violated("rows", "objects are neither in the catalog nor cleaned up", strays);
  logJournal(site, events);
  checkErased(events, swept, findings, true);
  checkDroppedUploads(events, findings);
  checkHolds(events, findings);
  checkTurns(events, findings);
  checkJournal(events, findings);
  findings.checked("rows", events.owed.length);
  for (const fate of gone.values()) findings.count(`Rows that are gone: ${fate}`);
  findings.count("Archives unpacked by the check", stored.size);

  await checkVerification(site, context, swept);
  expectSuccess(site, "`restore --all`", (await product.restore(context, { all: true })).failures);
  const live = await readLiveRows(site.admin, SCHEMAS);
  checkRestored(events, live, gone, findings);
  await restoreGenerations(site, context, swept, live.digests);
}

async function audit(site: Site, context: Context, when: string): Promise<Audit> {
  const { product, reader, admin, record, findings } = site;
  await product.publishJournal(context);
  const listed: Holdings["listed"] = [];
  for await (const archive of product.list(context)) listed.push(archive);
  const contents = await reader.contents();
  const journal = await reader.journalIn(contents).catch((error: Error) => {
    findings.violated("journal", `journal is unsound ${when}`, [error.message]);
    return [];
  });
  const events = new Events(record, await readLedger(admin), journal, digestsIn(contents));
  const holdings = {
    when,
    listed,
    live: await readLiveRows(admin, SCHEMAS),
    stored: await reader.archivesIn(contents),
  };
  return { ...holdings, events, gone: checkRows(events, holdings, findings) };
}

/** With the threads' ids in place of their digests. */
function logJournal({ log }: Site, events: Events): void {
  for (const thread of events.threads) {
    for (const entry of events.entriesOf(thread)) {
      const source = events.journal.includes(entry) ? "journal" : "lost primary's journal";
      log(`${source}: ${thread.id} ${entry.at} ${entry.action} by ${entry.actor} ${JSON.stringify(entry.details)}`);
    }
  }
}

/** No failover or older store has cost a hold that nobody released. */
async function checkHoldsStand({ product, record, findings }: Site, context: Context): Promise<void> {
  const cases = new Set<string>();
  for await (const hold of product.listHolds(context)) cases.add(hold.case);
  const lapsed = record.holds.filter((hold) => hold.until === Infinity && !cases.has(hold.case));
  findings.violated(
    "held",
    "holds that nobody released are gone",
    lapsed.map((hold) => hold.case),
  );
}

/**
 * Repeats each request that is unfinished, or that a run of the person's outlasted. With no hold or upload left to wait
 * for, only a run that seemed to be in flight may keep one pending.
 */
async function finishErasures({ site, operators }: Crew, context: Context, events: Events): Promise<void> {
  const { erasures } = site.record;
  const turns = events.threads.flatMap((thread) => thread.turns.filter(({ speaker }) => speaker));
  const isUnfinished = (person: string): boolean =>
    !erasures.some((erasure) => erasure.person === person && erasure.complete) ||
    turns.some(({ owner, ended }) => owner === person && ended >= events.askedToErase(person));
  const people = [...new Set(erasures.map(({ person }) => person))].filter(isUnfinished);
  // One at a time: two people's requests can share a reused id, and each would find the other's work half done.
  for (const person of people) {
    const { threads } = await operators.erase(person, context);
    const unfinished = threads.filter(({ outcome }) => outcome !== "erased" && outcome !== "pending");
    const examples = unfinished.map(({ threadId, problem }) => `${threadId} (${problem?.message})`);
    site.findings.violated("erased", `threads of ${person} could not be erased in the end`, examples);
  }
}

/** The product finds its journal sound, opens archives under every key, and calls damaged just those that were lost. */
async function checkVerification(site: Site, context: Context, swept: Audit): Promise<void> {
  const { product, findings, record } = site;
  const { sound, faults } = await product.verifyJournal(context);
  findings.violated("journal", "faults were found by `journal verify`", sound ? [] : [JSON.stringify(faults)]);
  const { damages, failures } = await product.verify(context);
  findings.violated(
    "keys",
    "archives could not be read",
    failures.map(({ message }) => message),
  );
  const lost = record.lostArchives.map(({ key }) => key);
  const wrong = damages.filter(({ key, threadId }) => !lost.includes(key) && !isDamaged(site, threadId));
  findings.violated(
    "rows",
    "archives were found damaged by `verify`",
    wrong.map(({ message }) => message),
  );
  const newest = site.identities.length - 1;
  findings.checked("keys", soundArchives(swept).filter(({ identity }) => identity < newest).length);
}

/** Deleted chats, and conversations that an unprotected thread began again, can still be brought back when asked for. */
async function restoreGenerations(site: Site, context: Context, swept: Audit, live: Set<string>): Promise<void> {
  const owed = new Set(swept.events.owed.map(({ digest }) => digest));
  const isSetAside = (digest: string): boolean => owed.has(digest) && !live.has(digest);
  const archives = soundArchives(swept).filter(
    ({ digests, threadId }) => digests.some(isSetAside) && !isDamaged(site, threadId),
  );
  for (const [at, { schema, threadId, generation, digests }] of archives.slice(-GENERATIONS_RESTORED).entries()) {
    const request = { schema, threadIds: [threadId], generation, toSchema: `copy_${at}`, evenIfForgotten: true };
    const { failures } = await site.product.restore(context, request);
    expectSuccess(site, "`restore --generation`", failures);
    if (failures.length > 0) continue;
    const back = (await readLiveRows(site.admin, [request.toSchema])).digests;
    const missing = digests.filter((digest) => !back.has(digest));
    site.findings.violated("restored", `rows of ${threadId} did not come back from their generation`, missing);
    site.findings.checked("restored", digests.length);
  }
}

/** Whether an older store lacked one of the thread's archives, for which the product rightly refuses it. */
function isDamaged({ record }: Site, threadId: string | undefined): boolean {
  return record.lostArchives.some((archive) => archive.threadId === threadId);
}

function expectSuccess(
  site: Site,
  what: string,
  failures: { threadId?: string; code: string; message: string }[],
): void {
  const unexplained = failures.filter(({ threadId, code }) => code !== "damaged" || !isDamaged(site, threadId));
  site.findings.violated(
    "restored",
    `failures of ${what}`,
    unexplained.map(({ message }) => message),
  );
}

function countWork({ findings, record }: Site, { journal }: Events): void {
  const entries = (...actions: string[]): number => journal.filter(({ action }) => actions.includes(action)).length;
  findings.count("Threads", record.threads.size);
  findings.count("Times a thread was archived or trimmed under the faults", entries("archive", "trim"));
  findings.count("Times a thread was restored or healed under the faults", entries("restore", "heal"));
  findings.count("Times a thread was erased under the faults", entries("erase"));
}
