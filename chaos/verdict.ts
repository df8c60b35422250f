import { join } from "node:path";
import { restore } from "../src/index.js";
import { runCli } from "../test/support/cli.js";
import { ArchiveReader } from "./check/archives.js";
import { type Audit, audit } from "./check/audit.js";
import { type Entry, liveDigests } from "./check/ledger.js";
import { currentConversation } from "./check/rows.js";
import { type Crew, EVERY_THREAD } from "./crew.js";
import { SCHEMAS, type Site } from "./site.js";

export interface Verdict {
  /** Under the faults, by the journal. */
  archived: number;
  restored: number;
  healed: number;
  archives: number;
  rows: number;
  lost: number;
  /** Rows that came back from an earlier generation, rather than with `restore --all`. */
  setAside: number;
}

/** Checks a site as the faults left it, then sweeps it empty and checks again, then restores it and checks again. */
export async function judge(crew: Crew): Promise<Verdict> {
  const { site } = crew;
  const reader = new ArchiveReader(site.admin, site.objects, site.folder);
  const work = await countWork(site);
  const afterFaults = await auditFor(site, reader, "after the faults");

  // A day passes, after which clean-up may remove what dead processes left.
  await site.admin.query("update coldthread.intents set expires_at = now() - interval '1 day'");
  await command(site, "archive", ...EVERY_THREAD);
  const swept = await auditFor(site, reader, "after the last sweep");
  complain(site, "rows outlived the last sweep", [...swept.live]);
  const strays = (await site.objects.list()).filter((key) => !swept.archives.keys.has(key));
  complain(site, "objects are neither in the catalog nor cleaned up", strays);

  for (const schema of SCHEMAS) await command(site, "restore", "--all", "--schema", schema);
  const live = await liveDigests(site.admin, SCHEMAS);
  await checkConversations(crew, swept.owed, live);
  const setAside = swept.owed.filter(({ digest }) => !live.has(digest));
  await restoreGenerations(site, swept, setAside);

  const lost = new Set([...afterFaults.lost, ...swept.lost].map(({ digest }) => digest)).size;
  return { ...work, archives: swept.archives.keys.size, rows: swept.owed.length, lost, setAside: setAside.length };
}

async function auditFor(site: Site, reader: ArchiveReader, when: string): Promise<Audit> {
  const found = await audit(site.admin, SCHEMAS, reader);
  complain(site, `rows are lost ${when}`, found.lost.map(nameOf));
  complain(site, `rows that nobody wrote were restored ${when}`, found.invented.map(nameOf));
  complain(site, `archives are unsound ${when}`, found.archives.unsound);
  return found;
}

/** Each thread must be back in its own place, as rows and as the runtime reads them. */
async function checkConversations({ site, conversations }: Crew, owed: Entry[], live: Set<string>): Promise<void> {
  const rowsOf = new Map<string, Entry[]>();
  for (const row of owed) rowsOf.get(row.thread)?.push(row) ?? rowsOf.set(row.thread, [row]);
  const [missing, forgetful]: [string[], string[]] = [[], []];
  for (const thread of conversations.threads.values()) {
    if (thread.deleted) continue;
    const rows = currentConversation(rowsOf.get(thread.id) ?? [], thread.protection === "plain");
    missing.push(...rows.filter(({ digest }) => !live.has(digest)).map(nameOf));
    if (thread.protection !== "wrapped" || thread.disturbed) continue;
    if (!(await conversations.remembers(thread))) forgetful.push(thread.id);
  }
  complain(site, "rows did not come back with `restore --all`", missing);
  complain(site, "restored threads lack what their users were told", forgetful);
}

/** An unprotected thread that started anew has its earlier conversations in earlier generations. */
async function restoreGenerations(site: Site, { archives }: Audit, rows: Entry[]): Promise<void> {
  const schemas = new Set<string>();
  for (const archive of new Set(rows.flatMap(({ digest }) => archives.holding.get(digest) ?? []))) {
    const { schema, thread, generation } = archive;
    const toSchema = `generation_${generation}`;
    const { failures } = await restore(site.context, {
      schema,
      threadIds: [thread],
      generation,
      toSchema,
      evenIfForgotten: true,
    });
    for (const { message } of failures) site.problems.push(message);
    if (failures.length === 0) schemas.add(toSchema);
  }
  const back = schemas.size > 0 ? await liveDigests(site.admin, [...schemas]) : new Set();
  complain(site, "rows came back with no restore", rows.filter(({ digest }) => !back.has(digest)).map(nameOf));
}

async function command(site: Site, ...args: string[]): Promise<void> {
  // With the default settings: the faults are over, and a slow machine should not pass for one.
  const config = join(site.folder, "calm.yaml");
  const { code, stderr } = await runCli([...args, "--config", config], site.env, { main: site.world.main });
  if (code !== 0) site.problems.push(`\`${args.join(" ")}\` exited with ${code}: ${stderr.slice(-500)}`);
}

async function countWork({ admin }: Site): Promise<Pick<Verdict, "archived" | "restored" | "healed">> {
  const { rows } = await admin.query(`select count(*) filter (where action in ('archive', 'trim'))::int as archived,
    count(*) filter (where action = 'restore')::int as restored, count(*) filter (where action = 'heal')::int as healed
    from coldthread.journal`);
  return rows[0];
}

function complain(site: Site, what: string, examples: string[]): void {
  if (examples.length > 0) site.problems.push(`${examples.length} ${what}, such as ${examples.slice(0, 3).join(", ")}`);
}

function nameOf({ thread, key }: Entry): string {
  return `${thread} ${key}`;
}
