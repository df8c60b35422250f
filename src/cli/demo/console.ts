import { once } from "node:events";
import { rename } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { Worker } from "node:worker_threads";
import { archiveOnQueue, restoreOnQueue } from "../../../workers/requests.js";
import { readArchives } from "../../catalog/archives.js";
import { TABLE_NAMES } from "../../checkpoints/layout.js";
import { erase } from "../../compliance/erase.js";
import { forget } from "../../compliance/forget.js";
import { placeHold } from "../../compliance/hold.js";
import type { Context } from "../../core/context.js";
import { measureOverview } from "../../maintenance/overview-figures.js";
import { addToken } from "../../maintenance/tokens.js";
import { serve } from "../../server/serve.js";
import { DAY } from "../../settings/units.js";
import { DISPUTE } from "./threads.js";

export interface DemoConsole {
  url: string;
  /** It carries a token of the throwaway database, so it works more than once. */
  signInLink: string;
  replayLink: string;
  stopped: Promise<void>;
}

export async function openConsole(context: Context): Promise<DemoConsole> {
  await seedDemoHistory(context);
  const { token } = await addToken(context, { name: "demo", roles: ["admin"] });
  // The demo's deployment has its worker already.
  const { url, stopped } = await serve(context, { workers: false });
  const replayLink = `${url}/#/replay?thread=${DISPUTE.threadId}`;
  return { url, signInLink: `${url}/#/sign-in?code=${token}`, replayLink, stopped };
}

const WEEKS = 7;
/** The default policy's age for a finished thread. */
const DUE_WEEKS = 2;

/** Adds weeks of history, so that every page of the console has something to show. Sizes are real; dates are set back. */
export async function seedDemoHistory(context: Context): Promise<void> {
  const [erased = "", held = "", unrestored = "", ...rest] = await simulateWeeks(context);
  await placeHold(context, {
    threadIds: [DISPUTE.threadId],
    case: "DSP-2210",
    reason: "The customer disputes the refund",
  });
  await placeHold(context, { threadIds: [held], case: "AUDIT-Q3", reason: "Sampled by the auditor" });
  const request = { threadIds: [erased, held], reason: "The customer asked for erasure", overrideRetention: true };
  for await (const _receipt of erase(context, request));
  await forget(context, rest.at(-1) ?? "");
  await failToRestore(context, unrestored);
  await measureOverview(context);
}

/** Each week has its threads, its sweep and its measurement. Returns the threads' ids, oldest first. */
async function simulateWeeks(context: Context): Promise<string[]> {
  const past = new Worker(new URL("./backdated-threads.js", import.meta.url), {
    workerData: { databaseUrl: context.settings.databaseUrl, store: context.settings.store },
  });
  const threadIds: string[] = [];
  try {
    for (let weeksAgo = WEEKS; weeksAgo >= 0; weeksAgo--) {
      past.postMessage(weeksAgo);
      const [written] = await once(past, "message");
      threadIds.push(...written);
      // This week's sweep is still to come, which leaves something in the plan.
      if (weeksAgo === 0) break;
      if (weeksAgo + DUE_WEEKS <= WEEKS) await archiveOnQueue(context, { olderThan: 7 * (weeksAgo + DUE_WEEKS) * DAY });
      // In a real week autovacuum would have freed the space for new rows.
      await context.db.query(`vacuum ${TABLE_NAMES.join(", ")}`);
      await measureOverview(context);
      await context.db.query(
        "update coldthread.measurements set hour = hour - $1::interval, at = at - $1::interval where at > now() - interval '1 day'",
        [`${weeksAgo} weeks`],
      );
    }
  } finally {
    await past.terminate();
  }
  return threadIds;
}

/** The archive is out of reach for a moment, so a retry in the console succeeds. */
async function failToRestore(context: Context, threadId: string): Promise<void> {
  const { db, settings } = context;
  const [archive] = await readArchives(db, settings.schema, [threadId]);
  const file = join(fileURLToPath(settings.store ?? ""), archive?.key ?? "");
  await rename(file, `${file}.away`);
  await restoreOnQueue(context, { threadIds: [threadId] });
  await rename(`${file}.away`, file);
}
