// The faults that leave the database and the store with different histories. Each ends with what docs/recovery.md says.

import { renameSync } from "node:fs";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Context, RebuildReport } from "../src/index.js";
import { withClient } from "../test/support/cluster.js";
import { promote, startCopy, stopFollowing } from "../test/support/copies.js";
import { readLedger, readLiveRows } from "./check/ledger.js";
import { begin, CLONE_ACTOR, type Failover, type Span } from "./check/record.js";
import type { Contents } from "./check/store.js";
import type { Crew } from "./crew.js";
import type { Strike } from "./director.js";
import { selectionOf } from "./operators.js";
import { onPort, POSTGRES_SETTINGS, SCHEMAS, type Site } from "./site.js";
import { eventually, within } from "./waiting.js";

type Copy = Awaited<ReturnType<typeof startCopy>>;

const COPY_SETTINGS = Object.entries(POSTGRES_SETTINGS).map((setting) => setting.join("="));
/** The least time by which a replica or a backup is behind. */
const LAG = 1500;
const PATIENCE = 60_000;
const REBUILDS_UNDER_FAULTS = 3;

/** Also after Postgres was down: pgbouncer would wait 15 seconds before it tried again. */
export async function restartPooler({ pooler }: Site): Promise<void> {
  await pooler.kill();
  await pooler.start();
}

/**
 * The primary crashes, and a replica that had stopped following takes its address. Workers and operators carry on.
 * The application is down until `rebuild` has run. The old primary comes back elsewhere, where it is a clone.
 */
export async function failOver({ crew, release, follow }: Strike): Promise<boolean> {
  const { site, users } = crew;
  const { postgres } = site;
  release();
  await site.oneRebuildAtATime(async () => {
    const replica = await startCopy(postgres.url, { standby: true, settings: COPY_SETTINGS });
    const lag = begin();
    await stopFollowing(replica, postgres);
    await Promise.all([replica.stop(), workMeanwhile(crew), eraseSomeone(crew, lag.began)]);
    await within(new Promise<void>((resolve) => follow(({ step }) => step.endsWith("COMMIT") && resolve())), LAG);

    await whileUnsettled(site, async () => {
      users.stopped = true;
      await postgres.kill();
      await site.pooler.kill();
      lag.ended = Date.now();
      site.log(`The primary crashed, ${lag.ended - lag.began} ms ahead of its replica`);
      swapData(postgres, replica);
      await Promise.all([replica.start(), users.settled().then(() => postgres.start())]);
      await promote(postgres);
      await site.pooler.start();

      const failover = await readLostPrimary(site, replica, lag);
      site.record.failovers.push(failover);
      await actAsClone(crew, replica);
      await replica.destroy();
      await requireRefusal(site, "a lagging replica");
      const reports = await rebuildUntilInService(crew);
      failover.reported = reports.flatMap(({ problems }) => problems.flatMap(({ threadId }) => threadId ?? []));
      await forgetAgain(crew, reports);
      users.forgetApprovals();
      users.stopped = false;
    });
  });
  await lookAtEndedChats(crew);
  return true;
}

/** A physical copy starts at another address, with the site's settings and credentials, while the site works on. */
export async function cloneActs({ crew, release }: Strike): Promise<boolean> {
  release();
  const clone = await startCopy(crew.site.postgres.url, { settings: COPY_SETTINGS });
  return (await actAsClone(crew, clone).finally(() => clone.destroy())) > 0;
}

/** The store is copied, and later made like that copy again. Both happen object by object, while the site works on. */
export async function putStoreBack({ crew, release }: Strike): Promise<boolean> {
  const { site } = crew;
  const { reader, objects, findings } = site;
  release();
  await site.oneRebuildAtATime(async () => {
    const backup = await reader.contents();
    await workMeanwhile(crew);
    await whileUnsettled(site, async () => {
      const removed = await makeLike(site, backup);
      site.log(`The store was put back, without ${[...removed.keys()]}`);
      // A process that had already checked the store may have left a claim since, which makes it look current.
      const keys = [...(await objects.list()).keys()];
      if (keys.every((key) => !key.startsWith("claims/") || backup.has(key)))
        await requireRefusal(site, "an older store");

      const wereListed = await listedKeys(site);
      const reports = await rebuildUntilInService(crew);
      const named = new Set(reports.flatMap(({ problems }) => problems.map(({ key }) => key)));
      const areListed = await listedKeys(site);
      const unnamed: string[] = [];
      for (const [key, archive] of await reader.archivesIn(removed)) {
        if (archive && named.has(key)) site.record.lostArchives.push(archive);
        else if (wereListed.has(key) && areListed.has(key)) unnamed.push(key);
      }
      findings.violated("said", "archives went with an older store, and `rebuild` did not say so", unnamed);
    });
  });
  await lookAtEndedChats(crew);
  return true;
}

/** Makes sure that the side that is to be lost has something of every kind, and has left a claim in the store. */
async function workMeanwhile({ site, users, operators }: Crew): Promise<void> {
  const [held, deleted, ...others] = users.someRecent(5);
  const archived = Promise.all(others.map((chat) => users.takeTurn(chat))).then(() => operators.sweep(others));
  const working = Promise.allSettled([
    sleep(LAG),
    archived,
    held && operators.hold({ threadId: held.id }),
    deleted && users.deleteChat(deleted),
    operators.releaseOldest(),
    operators.eraseApprover(),
  ]);
  await within(working, 3 * LAG);
  await persist(site, "expire", () => site.product.expire(site.context));
}

/** Past the proxies, since an erasure that meets the other faults is seldom over before the primary crashes. */
async function eraseSomeone({ site, users, operators }: Crew, before: number): Promise<void> {
  const chat = users.someRecent(Infinity).find(({ turns }) => turns.some(({ saw, ended }) => saw && ended < before));
  if (chat)
    await within(
      operators.erase(chat.owner, site.context).catch(() => {}),
      3 * LAG,
    );
}

async function whileUnsettled(site: Site, work: () => Promise<void>): Promise<void> {
  site.unsettledUntil = Infinity;
  await work().finally(() => {
    site.unsettledUntil = Date.now();
  });
}

function swapData(one: { logFile: string }, other: { logFile: string }): void {
  const [first, second] = [one, other].map(({ logFile }) => join(dirname(logFile), "data")) as [string, string];
  renameSync(first, `${first}-aside`);
  renameSync(second, first);
  renameSync(`${first}-aside`, second);
}

/** Only the harness ever sees this again. It says exactly what no other place had. */
async function readLostPrimary(site: Site, primary: Copy, lag: Span): Promise<Failover> {
  const { product, reader, objects } = site;
  // A transaction that had begun before the replica stopped may have ended after.
  const since = lag.began - PATIENCE;
  const [ledger, live] = await withClient(
    onPort(primary.port, site.db.adminUrl),
    async (client) => [await readLedger(client, since), await readLiveRows(client, SCHEMAS)] as const,
  );
  const context = connectTo(site, primary);
  const journal: Failover["journal"] = [];
  for await (const entry of product.listJournal(context, { since: new Date(since) })) journal.push(entry);
  const written = new Set(ledger.filter(({ at }) => at >= lag.began - LAG).map(({ thread }) => thread));
  const stored: Contents = new Map();
  for await (const { key, threadId } of product.list(context)) {
    const bytes = written.has(threadId) && (await objects.read(key));
    if (bytes) stored.set(key, bytes);
  }
  await context.close();
  const archived = new Set(
    [...(await reader.archivesIn(stored)).values()].flatMap((archive) => archive?.digests ?? []),
  );
  return { ...lag, ledger, journal, unarchived: [...live.digests].filter((row) => !archived.has(row)), reported: [] };
}

function connectTo(site: Site, { port }: Copy): Context {
  const url = onPort(port, site.db.url);
  return site.connect({ COLDTHREAD_DATABASE_URL: url, COLDTHREAD_QUEUE_URL: url }, CLONE_ACTOR);
}

/** Tries every kind of change, and returns how many were refused. What one destroyed, the check would miss too. */
async function actAsClone({ site, users }: Crew, clone: Copy): Promise<number> {
  const { product, findings, record } = site;
  const context = connectTo(site, clone);
  const threadIds = users.someRecent(3).map(({ id }) => id);
  const hold = record.holds.findLast(({ until }) => until === Infinity);
  const why = { case: hold?.case ?? CLONE_ACTOR, reason: "A test in staging" };
  const changes: Record<string, () => Promise<unknown>> = {
    sweep: () => product.archive(context, { olderThan: 0, include: "all", remove: "whole" }),
    hold: () => product.placeHold(context, { ...why, threadIds }),
    release: () => product.releaseHold(context, { ...why, ...selectionOf(hold ?? { person: users.people[0] }) }),
    forget: () => product.forget(context, `${threadIds[0]}`),
    erase: () =>
      product.eraseAll(context, { ...why, where: { user_id: `${users.people[0]}` }, overrideRetention: true }),
    expire: () => product.expire(context),
    "journal copy": () => product.publishJournal(context),
  };
  // A clone may restore, and must keep the entries that this makes to itself.
  await product.restore(context, { threadIds }).catch((error: unknown) => site.log(`clone: ${error}`));
  const allowed: string[] = [];
  let refused = 0;
  for (const [name, change] of Object.entries(changes)) {
    const outcome = await outcomeOf(change());
    site.log(`clone: ${name}: ${outcome}`);
    if (outcome === "done") allowed.push(name);
    if (outcome === "refused") refused++;
  }
  await context.close();
  findings.violated("clone", "changes by a clone were not refused", allowed);
  findings.checked("clone", refused);
  return refused;
}

/** The first that an operator hears of the disaster: nothing more is destroyed until `rebuild` has run. */
async function requireRefusal(site: Site, what: string): Promise<void> {
  let outcome = "";
  await eventually(async () => {
    outcome = await outcomeOf(site.product.expire(site.context));
    return outcome !== "unavailable";
  }, PATIENCE);
  site.findings.violated("said", `changes went ahead on ${what}`, outcome === "refused" ? [] : [`expire: ${outcome}`]);
  site.findings.checked("said", 1);
}

/** `done`, or the code of its error. */
function outcomeOf(work: Promise<unknown>): Promise<string> {
  return work.then(
    (report) => Object(report).error?.code ?? "done",
    (error: unknown) => Object(error).code ?? `${error}`,
  );
}

/** The first attempts meet the other faults. Returns the report of each that came to its end. */
async function rebuildUntilInService({ site, operators }: Crew): Promise<RebuildReport[]> {
  const reports: RebuildReport[] = [];
  let attempts = 0;
  await persist(site, "rebuild", async () => {
    const report = await (attempts++ < REBUILDS_UNDER_FAULTS
      ? operators.rebuild()
      : site.product.rebuild(site.context));
    site.log(`Rebuilt: ${JSON.stringify(report)}`);
    reports.push(report);
    const unfinished = report.problems.find(({ retryable }) => retryable);
    if (!report.inService || unfinished) throw new Error(JSON.stringify(unfinished ?? report));
  });
  return reports;
}

/** A wrapper hides the rows of a deleted chat that a replica brought back. For others, `rebuild` says what to do. */
async function forgetAgain({ site, users }: Crew, reports: RebuildReport[]): Promise<void> {
  const notices = reports.flatMap(({ notices }) => notices).filter((notice) => notice.includes("coldthread forget"));
  for (const { id, application } of users.chats) {
    if (application.wrapped || !notices.some((notice) => notice.includes(`"${id}"`))) continue;
    const forget = (): Promise<unknown> => site.product.forget(site.context, id, application.schema, { hide: true });
    await persist(site, "forget", forget);
  }
}

/** Before a sweep can put right what `rebuild` should have. */
async function lookAtEndedChats({ users }: Crew): Promise<void> {
  const ended = users.chats.filter(({ owner, deletions }) => deletions.length > 0 || !users.people.includes(owner));
  await Promise.all(ended.slice(-8).map((chat) => users.look(chat)));
}

/** Returns the objects that it removed. The claims go first, so that the product can tell from the start. */
async function makeLike({ reader, objects }: Site, backup: Contents): Promise<Contents> {
  const now = await reader.contents();
  for (const key of (await objects.list()).keys()) if (key.startsWith("claims/")) await objects.remove(key);
  const removed: Contents = new Map([...now].filter(([key]) => !backup.has(key)));
  for (const key of removed.keys()) await objects.remove(key);
  for (const [key, bytes] of backup) {
    if (key.startsWith("claims/") || !now.get(key)?.equals(bytes)) await objects.write(key, bytes);
  }
  return removed;
}

async function listedKeys(site: Site): Promise<Set<string>> {
  const keys = new Set<string>();
  await persist(site, "list", async () => {
    for await (const { key } of site.product.list(site.context)) keys.add(key);
  });
  return keys;
}

/** Other faults go on meanwhile, so a step may need several attempts. */
async function persist(site: Site, what: string, work: () => Promise<unknown>): Promise<void> {
  let failure: unknown;
  const attempt = (): Promise<boolean> =>
    work().then(
      () => true,
      (error: unknown) => {
        site.log(`${what}: ${error}`);
        failure = error;
        return false;
      },
    );
  if (!(await eventually(attempt, PATIENCE, 200))) throw new Error(`\`${what}\` never succeeded: ${failure}`);
}
