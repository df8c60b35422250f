import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { beforeAll, describe, expect, test } from "vitest";
import { addToken, archive, listJournal, restore } from "../../src/index.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, tag, wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { bearer, startServer, threadPath } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";
import { describedApi } from "./support.js";

const IN_A_PATH = ["a/b?c#d", "100%25 %zz", "line\nbreak", "<b>שלום</b>+", "-", "x".repeat(2500)];
const NOT_IN_A_PATH = [".", "..", ""];

let world: Awaited<ReturnType<typeof databaseWith>>;
let context: ReturnType<typeof testContext>;
let server: Awaited<ReturnType<typeof startServer>>;
let admin: typeof server.admin;
let restorer: typeof server.admin;
let api: ReturnType<typeof describedApi>;

beforeAll(async () => {
  world = await databaseWith();
  context = testContext(world.db, { index: ["tenant"], schedule: { cron: "0 0 1 1 *" } });
  server = await startServer(context);
  admin = server.admin;
  api = describedApi((await admin.get("/api/v1/openapi.json")).bytes.toString());
  restorer = bearer(server, (await addToken(context, { name: "bot", roles: ["restore"] })).token);
});

async function live(...threadIds: string[]) {
  for (const id of threadIds) await world.agent.say(id, `hello from ${id}`);
}

async function archived(...threadIds: string[]) {
  await live(...threadIds);
  await archiveOnly(context, ...threadIds);
}

/** The body of a good answer, which must be what the OpenAPI document says. */
async function good(name: string, answering: ReturnType<typeof admin.get>, status = 200) {
  const answer = await answering;
  expect(answer.status, answer.bytes.toString()).toBe(status);
  api.check(name, status, answer.body);
  return answer.body;
}

async function allOf(name: string, query: string) {
  const items = [];
  for (let cursor = ""; ; ) {
    const page = await good(name, admin.get(`${api.pathOf(name)}?${query}${cursor}`));
    items.push(...page.items);
    if (!page.nextCursor) return items;
    cursor = `&cursor=${page.nextCursor}`;
  }
}

const idsOf = async (query: string) => (await allOf("threads", query)).map(({ threadId }) => threadId);
const entries = (threadId: string, action: string) =>
  collect(listJournal(context, { threadIds: [threadId], actions: [action] }));
const ended = (id: string) =>
  expect.poll(async () => (await admin.get(`/api/v1/jobs/${id}`)).body.status, { timeout: 60_000 }).toBe("done");

/** Returns what undoes it. */
async function damage(threadId: string) {
  const { generations } = (await admin.get(threadPath(threadId))).body;
  const path = join(fileURLToPath(context.settings.store ?? ""), generations[0].key);
  const sound = readFileSync(path);
  writeFileSync(path, Buffer.from(sound).fill(0, 100, 110));
  return () => writeFileSync(path, sound);
}

test("an answer that the document does not describe is noticed", async () => {
  const { body } = await admin.get("/api/v1/session");
  api.check("session", 200, body);
  expect(() => api.check("session", 200, { ...body, roles: ["root"] })).toThrow("roles");
  expect(() => api.check("threads", 200, { items: [{}], nextCursor: null, unlabelled: null })).toThrow("threadId");
});

describe("threads", () => {
  beforeAll(async () => {
    await live("l1", "l2", "l3", "l4", "l5", "l6");
    await world.agent.say("l7", "a refund, please");
    for (const id of ["l2", "l5"]) await tag(world.db, id, { tenant: "acme" });
    await archiveOnly(context, "l4", "l5", "l6");
    await restore(context, { threadIds: ["l6"] });
  });

  test.each([1, 2, 3, 50])("pages of %i give each thread once, archived ones first", async (limit) => {
    expect(await idsOf(`limit=${limit}`)).toEqual(["l4", "l5", "l6", "l1", "l2", "l3", "l7"]);
  });

  test.each([
    ["status=archived", ["l4", "l5"]],
    ["status=live&limit=1", ["l6", "l1", "l2", "l3", "l7"]],
    ["state=waiting&state=failed", ["l7"]],
    ["where=tenant=acme&limit=1", ["l5", "l2"]],
    ["prefix=l1", ["l1"]],
    ["prefix=l&limit=4&state=finished", ["l4", "l5", "l6", "l1", "l2", "l3"]],
    ["prefix=%25", []],
    ["until=2020-01-01", []],
    ["damaged=true", []],
  ])("the filter %s", async (query, expected) => {
    expect(await idsOf(query)).toEqual(expected);
  });

  test.each([
    "limit=0",
    "state=done",
    "cursor=x",
    "prefix=%00",
    "since=soon",
    "colour=red",
    "schema=other",
    "where=user=1",
  ])("%s is refused as a problem", async (query) => {
    const { headers, body } = await admin.get(`/api/v1/threads?${query}`);
    expect(headers.get("content-type")).toBe("application/problem+json");
    expect(body).toMatchObject({ status: 400, code: "usage", retryable: false });
  });

  test("search finds text in live and archived threads", async () => {
    const find = async (text: string, query = "") =>
      (await good("search", admin.post(`/api/v1/search${query}`, { text }))).items.map((hit) => hit.thread.threadId);
    expect([await find("FROM L4"), await find("refund"), await find("hello", "?prefix=z")]).toEqual([
      ["l4"],
      ["l7"],
      [],
    ]);
  });

  test("a replay and its steps are journalled once, under each caller's name", async () => {
    const viewer = bearer(server, (await addToken(context, { name: "reader", roles: ["viewer"] })).token);
    const replay = await good("replay", admin.get(threadPath("l4", "/replay")));
    const last = `/replay/step?number=${replay.steps.length}`;
    const head = await good("replayStep", admin.get(threadPath("l4", last)));
    expect(head).toMatchObject({
      state: replay.state,
      messages: replay.messages,
      changes: replay.steps.at(-1).changes,
    });
    const whole = await good("replayStep", viewer.get(threadPath("l4", `${last}&from=1`)));
    expect(whole.changes).toContainEqual(expect.objectContaining({ path: ["notes"] }));
    expect((await admin.get(threadPath("l4", "/replay/step?number=99"))).status).toBe(404);
    expect((await entries("l4", "replay")).map(({ actor }) => actor)).toEqual(["env:api-token", "reader"]);
  });

  test("an unknown thread is 404", async () => {
    for (const rest of ["", "/replay"]) expect((await admin.get(threadPath("nobody", rest))).status).toBe(404);
    for (const rest of ["/restore?wait=true", "/restore", "/forget", "/verify"]) {
      expect((await admin.post(threadPath("nobody", rest))).status).toBe(404);
    }
    expect((await admin.post("/api/v1/holds", { threadIds: ["nobody"], case: "c", reason: "r" })).status).toBe(404);
    expect((await admin.post("/api/v1/exports", { threadIds: ["nobody"] })).status).toBe(404);
  });

  test("any id works, and none reaches the log", async () => {
    const ids = [...IN_A_PATH, ...NOT_IN_A_PATH];
    for (const [n, id] of ids.entries()) {
      await live(`odd${n}`);
      for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]) {
        await world.db.query(`update ${table} set thread_id = $1 where thread_id = $2`, [id, `odd${n}`]);
      }
    }
    await archiveOnly(context, ...ids);
    for (const id of IN_A_PATH) expect((await good("thread", admin.get(threadPath(id)))).threadId).toBe(id);
    for (const threadId of ids) {
      const replay = await good("replay", admin.get(threadPath("-", `/replay?${new URLSearchParams({ threadId })}`)));
      const restored = await good("restore", admin.post(threadPath("-", "/restore?wait=true"), { threadId }));
      expect([replay.threadId, restored.threadId, restored.outcome]).toEqual([threadId, threadId, "restored"]);
    }
    expect((await admin.post(threadPath("l1", "/forget"), { threadId: "l2" })).status).toBe(400);
    expect((await admin.get("/api/v1/threads/%ff")).status).toBe(400);
    expect(JSON.stringify(server.logged)).not.toMatch(/שלום|xxxx|a\/b/);
  });
});

describe("restore", () => {
  test("50 at once restore the thread once, and one more does nothing", async () => {
    await archived("busy");
    const ask = () => good("restore", restorer.post(threadPath("busy", "/restore?wait=true")));
    const answers = await Promise.all(Array.from({ length: 50 }, ask));
    expect(new Set(answers.flatMap(({ job }) => job?.id ?? [])).size).toBe(1);
    expect(await entries("busy", "restore")).toMatchObject([{ actor: "bot" }]);
    expect(await world.agent.transcript("busy")).toHaveLength(2);
    expect(await ask()).toMatchObject({ outcome: "live", job: null });
  });

  test("without wait, it gives a job to follow", async () => {
    await archived("later");
    const { body } = await restorer.post(threadPath("later", "/restore"), { reason: "she is back", case: "T-1" });
    await ended(body.job.id);
    expect(await good("job", restorer.get(`/api/v1/jobs/${body.job.id}`))).toMatchObject({ result: { threads: 1 } });
    expect(await entries("later", "restore-asked")).toMatchObject([{ note: "she is back", case: "T-1" }]);
  });

  test("a forgotten thread comes back only for a person who insists", async () => {
    await live("deleted");
    await good("forget", admin.post(threadPath("deleted", "/forget")));
    const path = threadPath("deleted", "/restore?wait=true");
    expect((await restorer.post(threadPath("deleted", "/recall"))).body.outcome).toBe("forgotten");
    expect((await restorer.post(path)).status).toBe(409);
    expect((await restorer.post(path, { evenIfForgotten: true })).status).toBe(403);
    expect(await restore(context, { threadIds: ["deleted"], spareForgotten: true })).toMatchObject({ restored: 0 });
    expect((await admin.post(path, { evenIfForgotten: true })).body.outcome).toBe("restored");
  });

  test("a failure is listed until a retry makes it good", async () => {
    await archived("broken");
    const mend = await damage("broken");
    expect((await admin.post(threadPath("broken", "/restore?wait=true"))).body).toMatchObject({ code: "damaged" });
    expect((await restorer.post(threadPath("broken", "/recall"))).body).toMatchObject({ status: 500, code: "damaged" });
    expect(await good("verify", admin.post(threadPath("broken", "/verify")))).toMatchObject({ damaged: 1 });
    expect(await idsOf("damaged=true")).toEqual(["broken"]);
    const { attention } = await good("overview", admin.get("/api/v1/overview"));
    expect(attention.map(({ kind }) => kind)).toEqual(["damage", "failed-jobs"]);
    expect(JSON.stringify(server.logged)).not.toContain("broken");
    const [failure] = await allOf("jobs", "status=failed");
    expect(failure).toMatchObject({ threadId: "broken", problem: { code: "damaged" } });
    mend();
    await ended((await admin.post(`/api/v1/jobs/${failure.id}/retry`)).body.id);
    expect(await allOf("jobs", "status=failed")).toEqual([]);
  });
});

describe("recall", () => {
  const recall = (threadId: string, body = {}) => good("recall", restorer.post(threadPath(threadId, "/recall"), body));

  test("tells live from restored, and the epoch shows a move in between", async () => {
    expect(await recall("back")).toEqual({ outcome: "live", epoch: 0 });
    await archived("back");
    expect(await recall("back")).toEqual({ outcome: "restored", epoch: 2 });
    expect(await recall("back", { found: true })).toEqual({ outcome: "live", epoch: 2 });
    expect(await world.agent.transcript("back")).toHaveLength(2);
    expect(await entries("back", "restore")).toMatchObject([{ actor: "bot" }]);
  });

  test("brings a trimmed thread's history back only for a listing", async () => {
    await live("long");
    await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["long"] });
    expect((await recall("long", { found: true })).outcome).toBe("live");
    expect((await recall("long", { history: true })).outcome).toBe("restored");
  });

  test("during a rebuild, calls a thread new only if the store has no archive of it", async () => {
    await archived("not-yet-listed");
    // A rebuild has not reached this thread, so the catalog has it under no id that a saver would ask for.
    const rename = (from: string, to: string) =>
      context.db.query("update coldthread.threads set thread_id = $2 where thread_id = $1", [from, to]);
    await rename("not-yet-listed", "aside");
    await context.db.query("update coldthread.control set rebuilding = true");
    const known = await restorer.post(threadPath("not-yet-listed", "/recall"));
    const unknown = await restorer.post(threadPath("unheard-of", "/recall"));
    await context.db.query("update coldthread.control set rebuilding = false");
    await rename("aside", "not-yet-listed");
    expect([409, 503]).toContain(known.status);
    expect(unknown).toMatchObject({ status: 200, body: { outcome: "live" } });
  });
});

describe("compliance", () => {
  test("a hold stops an erasure, and after the erasure nothing of the thread is served or kept", async () => {
    await live("h1");
    await archived("h2", "subject@example.com");
    const id = "subject@example.com";
    const grounds = { threadIds: [id], case: "LIT-1", reason: "court order" };
    const erase = (dryRun?: boolean) => admin.post("/api/v1/erasures", { ...grounds, overrideRetention: true, dryRun });
    await good("replay", admin.get(threadPath(id, "/replay")));
    await damage(id);
    await restorer.post(threadPath(id, "/recall"));
    expect((await erase()).status).toBe(400);
    expect((await good("erase", erase(true))).receipts).toMatchObject([{ outcome: "would-erase" }]);
    await good("placeHold", admin.post("/api/v1/holds", { ...grounds, threadIds: [id, "h1", "h2"] }));
    expect((await allOf("holds", "limit=2&case=LIT-1")).map(({ threadId }) => threadId)).toEqual(["h1", "h2", id]);
    expect(await idsOf("held=true")).toEqual(["h1", "h2", id]);
    expect((await good("erase", erase(false))).receipts).toMatchObject([{ outcome: "pending" }]);
    expect(await good("thread", admin.get(threadPath(id)))).toMatchObject({ erasureWaiting: true, held: true });
    expect((await good("pendingErasures", admin.get("/api/v1/erasures/pending"))).waiting).toHaveLength(1);
    await good("releaseHold", admin.post("/api/v1/holds/release", grounds));
    const { receipts } = await good("erasePending", admin.post("/api/v1/erasures/pending", { dryRun: false }));
    expect(receipts).toMatchObject([{ outcome: "erased" }]);
    expect((await admin.get(threadPath(id, "/replay/step?number=1"))).status).toBe(404);
    expect(await wholeDump(world.db)).not.toContain(id);
  });

  test("an export that fails half-way breaks the connection", async () => {
    await archived("cut-short");
    const journal = "alter table coldthread.journal";
    await context.db.query(`${journal} add constraint fault check (action <> 'bundle') not valid`);
    const outcome = await admin.post("/api/v1/exports", { threadIds: ["cut-short"] }).catch((error) => error);
    await context.db.query(`${journal} drop constraint fault`);
    expect(outcome).toMatchObject({ message: "terminated" });
  });

  test("the evidence unpacks with tar, and its checksums hold", async () => {
    await archived("evidence");
    const { bytes, headers } = await admin.post("/api/v1/exports", { threadIds: ["evidence"], case: "AUD-1" });
    expect(headers.get("content-disposition")).toMatch(/^attachment; filename="coldthread-evidence-.*\.tar"$/);
    const cwd = temporaryFolder();
    execFileSync("tar", ["-x"], { cwd, input: bytes });
    execFileSync("sha256sum", ["--check", "SHA256SUMS"], { cwd });
    const manifest = JSON.parse(readFileSync(join(cwd, "manifest.json"), "utf8"));
    expect(manifest).toMatchObject({ actor: "env:api-token", case: "AUD-1", threads: [{ threadId: "evidence" }] });
  });

  test("the journal is paged newest first, verified and reported on", async () => {
    await archived("audited");
    const listed = await allOf("journal", "limit=7&action=archive");
    expect(listed[0].threadId).toBe("audited");
    const all = await collect(listJournal(context, { actions: ["archive"] }));
    expect(listed.map(({ seq }) => seq)).toEqual(all.map(({ seq }) => seq).reverse());
    expect((await good("verifyJournal", admin.post("/api/v1/journal/verify"))).sound).toBe(true);
    expect((await admin.get("/api/v1/report")).body.archived).toBeGreaterThanOrEqual(all.length);
    expect((await admin.get("/api/v1/report?format=csv")).bytes.toString()).toContain("audited");
  });
});

describe("sweeps", () => {
  test("a pause refuses one, and a webhook's own body starts one", async () => {
    await good("pause", admin.post("/api/v1/pause", { reason: "incident" }));
    expect((await admin.post("/api/v1/sweeps")).status).toBe(409);
    expect((await good("overview", admin.get("/api/v1/overview"))).pause.reason).toBe("incident");
    expect((await good("resume", admin.post("/api/v1/resume"))).wasPaused).toBe(true);
    expect((await admin.post("/api/v1/sweeps", { dryRun: true })).status).toBe(400);
    for (const body of ["event=tick", { event: "tick" }]) {
      expect(await good("sweep", admin.post("/api/v1/sweeps?wait=true", body))).toMatchObject({ status: "done" });
    }
    const runs = await allOf("runs", "limit=3");
    expect(runs[0]).toMatchObject({ actor: "env:api-token", outcome: "done" });
    expect(runs).toHaveLength(runs[0].id);
  });

  test("the plan and the overview count the same live threads as the tables hold", async () => {
    await live("counted");
    const [{ count }] = await world.db.query("select count(distinct thread_id)::int from checkpoints");
    const planned = [...(await allOf("plan", "action=keep&limit=4")), ...(await allOf("plan", "limit=4"))];
    expect(new Set(planned.map(({ threadId }) => threadId)).size).toBe(count);
    await context.db.query("delete from coldthread.measurements");
    const overview = () => good("overview", admin.get("/api/v1/overview"));
    await expect.poll(async () => (await overview()).measured?.threadsByStatus.live, { timeout: 60_000 }).toBe(count);
    const { history, measured, nextSweep } = await overview();
    expect(history.at(-1).coldBytes).toBe(measured.coldBytes);
    expect(nextSweep).toMatch(/-01-01T00:00:00/);
  });
});
