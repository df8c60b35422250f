import { describe, expect, it } from "vitest";
import type { ThreadFacts } from "../../src/checkpoints/state.js";
import { type CatalogFacts, decide, type PolicyOverrides, parseInclude, retainUntil } from "../../src/policy/decide.js";
import { labelKeys } from "../../src/policy/labels.js";
import { type SettingsInput, settingsSchema } from "../../src/settings/schema.js";
import { THREAD_STATES, type ThreadState } from "../../src/settings/settings.js";
import { DAY } from "../../src/settings/units.js";

const now = new Date("2026-06-01T00:00:00Z");
const ago = (days: number) => new Date(now.getTime() - days * DAY);

function thread(
  state: ThreadState,
  idleDays: number | null,
  more: Partial<ThreadFacts & CatalogFacts & { labels: Record<string, string[]> }> = {},
) {
  const lastActivity = idleDays === null ? null : ago(idleDays);
  const facts = {
    threadId: "t",
    state,
    firstActivity: null,
    lastActivity,
    headCheckpointId: null,
    ...more,
  };
  return {
    schema: "public",
    facts,
    labels: more.labels ?? {},
    catalog: { held: false, restoredAt: null, firstSeenAt: null, ...more },
  };
}

function under(policy: SettingsInput["policy"]) {
  const parsed = settingsSchema.parse({ policy }).policy;
  return (candidate: ReturnType<typeof thread>, choice: PolicyOverrides = {}) => decide(candidate, choice, parsed, now);
}

describe("the default policy", () => {
  const judge = under({});
  const going = (days: number, choice?: PolicyOverrides) =>
    THREAD_STATES.filter((state) => judge(thread(state, days), choice).action === "archive");

  it("takes nothing at 13 days, finished threads at 15, and no waiting thread at 400", () => {
    expect(going(13)).toEqual([]);
    expect(going(15)).toEqual(["finished"]);
    expect(going(400)).toEqual(["finished", "failed", "stopped", "unknown"]);
  });

  it("says why", () => {
    expect(judge(thread("finished", 21.5))).toEqual({
      action: "archive",
      cause: "due",
      reason: "finished, idle 21d, past 14d",
    });
    expect(judge(thread("failed", 3))).toEqual({
      action: "keep",
      cause: "too-recent",
      reason: "failed, idle 3d, under 90d",
    });
    expect(judge(thread("waiting", 3))).toEqual({ action: "keep", cause: "state", reason: "waiting, never archived" });
  });

  it("lets --older-than replace ages, and only --include add a state", () => {
    expect(going(2, { olderThan: DAY })).toEqual(["finished", "failed", "stopped", "unknown"]);
    expect(going(20, { olderThan: 30 * DAY })).toEqual([]);
    expect(going(2, { olderThan: DAY, include: ["waiting"] })).toEqual(THREAD_STATES);
    expect(going(89, { include: "all" })).toEqual(["finished"]);
    expect(going(90, { include: ["waiting"] })).toEqual(THREAD_STATES);
  });

  it("keeps an included thread when no age is finite", () => {
    const never = under({ finished: "never", failed: "never", stopped: "never", unknown: "never" });
    expect(never(thread("waiting", 9999), { include: "all" }).cause).toBe("state");
  });

  it("rests a restored thread, for --older-than if that is given", () => {
    const restored = (days: number) => thread("finished", 100, { restoredAt: ago(days) });
    expect(judge(restored(6)).cause).toBe("resting");
    expect(judge(restored(8)).cause).toBe("due");
    expect(judge(restored(2), { olderThan: DAY }).cause).toBe("due");
    expect(judge(restored(8), { olderThan: 30 * DAY }).cause).toBe("resting");
  });

  it("is cautious about odd times, unless told --older-than 0s", () => {
    const odd = [
      thread("finished", null),
      thread("finished", null, { firstSeenAt: ago(13) }),
      thread("finished", -400),
      thread("finished", Number.NaN),
      thread("finished", 100, { restoredAt: ago(-1) }),
    ];
    expect(odd.map((one) => judge(one).cause)).toEqual([
      "no-time",
      "too-recent",
      "too-recent",
      "too-recent",
      "resting",
    ]);
    for (const one of odd) expect(judge(one, { olderThan: 0 }).cause).toBe("due");
    expect(judge(thread("finished", null, { firstSeenAt: ago(15) })).cause).toBe("due");
  });

  it("narrows by --where even when everything is asked for", () => {
    const choice: PolicyOverrides = { olderThan: 0, include: "all", where: { tenant: "a", plan: "b" } };
    expect(judge(thread("finished", 99, { labels: { tenant: ["a"] } }), choice).cause).toBe("filtered");
    expect(judge(thread("finished", 99, { labels: { tenant: ["z", "a"], plan: ["b"] } }), choice).cause).toBe("due");
  });
});

describe("rules", () => {
  const rules = [
    { name: "eu", match: { schema: "eu", prefix: "t" }, finished: "never" },
    { name: "acme", match: { metadata: { tenant: "acme" } }, finished: "200d", keep: "7y" },
    { match: { prefix: "tmp-" }, finished: "1d", failed: "1d" },
  ];
  const judge = under({ rules });
  const settings = settingsSchema.parse({ policy: { rules }, index: ["user", "tenant"] });
  const acme = { threadId: "tmp-1", labels: { tenant: ["acme"] } };

  it("applies the first that matches, and no other", () => {
    expect(judge(thread("finished", 2, { threadId: "tmp-1" })).reason).toBe("finished, idle 2d, past 1d (rule 3)");
    expect(judge(thread("finished", 2, acme)).reason).toBe("finished, idle 2d, under 200d (rule acme)");
    expect(judge(thread("failed", 2, acme)).reason).toBe("failed, idle 2d, under 90d (rule acme)");
    expect(judge(thread("finished", 2)).reason).toBe("finished, idle 2d, under 14d");
  });

  it("treats a rule's ages as it treats the policy's", () => {
    expect(judge(thread("finished", 2, acme), { olderThan: DAY }).cause).toBe("due");
    expect(judge({ ...thread("finished", 999), schema: "eu" }, { olderThan: 0 }).cause).toBe("state");
    expect(judge(thread("waiting", 199, acme), { include: ["waiting"] }).cause).toBe("too-recent");
  });

  it("sets retention", () => {
    const schema = "public";
    expect(retainUntil({ schema, threadId: "t", labels: {} }, ago(5), settings)).toEqual(ago(5 - 365));
    expect(retainUntil({ schema, ...acme }, now, settings)).toEqual(ago(-2555));
  });

  it("gives a thread with several values the longest age and retention that any earns", () => {
    const short = [{ match: { metadata: { tenant: "free" } }, finished: "1d", keep: "30d" }, ...rules];
    const terms = settingsSchema.parse({ policy: { rules: short } });
    const kept = (...tenant: string[]) =>
      retainUntil({ schema: "public", threadId: "t", labels: { tenant } }, now, terms);
    expect([kept("free"), kept("free", "other"), kept("free", "acme")]).toEqual([ago(-30), ago(-365), ago(-2555)]);
    const cause = (...tenant: string[]) =>
      under({ rules: short })(thread("finished", 20, { labels: { tenant } })).cause;
    expect([cause("free"), cause("free", "other"), cause("free", "acme"), cause("acme", "free")]).toEqual([
      "due",
      "due",
      "too-recent",
      "too-recent",
    ]);
  });

  it("names the labels that it needs", () => {
    expect(labelKeys({ ...settings, labels: { idPattern: "{graph}/*" } })).toEqual(["user", "tenant", "graph"]);
  });
});

describe("the application's table", () => {
  const table = { name: "meta", status: "s", updatedAt: "u", states: { closed: "finished", ask: "waiting" } } as const;
  const judge = under({ table });
  const listed = (status: string | null, updated: number | null, idle = 30) =>
    thread("finished", idle, { listed: { status, updatedAt: updated === null ? null : ago(updated) } });

  it.each([
    ["closed", 30, "due"],
    ["closed", null, "due"],
    ["finished", 30, "due"],
    ["closed", 13, "table"],
    ["closed", -1, "table"],
    ["failed", 30, "table"],
    ["ask", 30, "table"],
    ["open", 30, "table"],
    ["constructor", 30, "table"],
    [null, 30, "table"],
  ])("with status %s, changed %s days ago: %s", (status, updated, cause) => {
    expect(judge(listed(status, updated)).cause).toBe(cause);
  });

  it("measures from the later time", () => {
    expect(judge(listed("failed", 400, 89)).reason).toBe("finished, but in meta failed, idle 89d, under 90d");
    expect(judge(listed("failed", 400, 90)).cause).toBe("due");
  });

  it("needs no status column", () => {
    const byTime = under({ table: { name: "meta", updatedAt: "u" } });
    expect([13, 15].map((days) => byTime(listed(null, days)).cause)).toEqual(["table", "due"]);
  });

  it("follows `unlisted`, and keeps a thread that nobody looked up", () => {
    const lenient = under({ table: { ...table, unlisted: "checkpoints" } });
    expect(judge(thread("finished", 30, { listed: null })).cause).toBe("table");
    expect(lenient(thread("finished", 30, { listed: null })).cause).toBe("due");
    expect(lenient(thread("finished", 30)).cause).toBe("table");
  });

  it("still counts its statuses under --older-than 0s", () => {
    const causes = ["closed", "ask", "open"].map((status) => judge(listed(status, -1), { olderThan: 0 }).cause);
    expect(causes).toEqual(["due", "table", "table"]);
  });
});

it("reads --include", () => {
  expect(parseInclude("Waiting, failed,waiting")).toEqual(["waiting", "failed"]);
  expect(parseInclude("ALL")).toBe("all");
  for (const text of ["", ",", "all,wating"]) expect(() => parseInclude(text)).toThrow("is not a state");
});
