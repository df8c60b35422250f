import { expect, test } from "vitest";
import { decision, isTrimDue, removalOf } from "../../src/policy/decide.js";
import { settingsSchema } from "../../src/settings/schema.js";
import { DAY } from "../../src/settings/units.js";

const now = new Date("2026-06-01T00:00:00Z");
const ago = (days: number) => new Date(now.getTime() - days * DAY);
const factsOf = (headCheckpointId: string | null, idleDays: number) =>
  ({ threadId: "t", state: "finished", firstActivity: null, lastActivity: ago(idleDays), headCheckpointId }) as const;

test.each([
  ["a wrapper wrote last", "auto", "b", 30, { wrappedCheckpointId: "b" }, "whole"],
  ["a wrapper wrote last", "history", "b", 30, { wrappedCheckpointId: "b" }, "history"],
  ["a wrapper wrote earlier", "auto", "b", 30, { wrappedCheckpointId: "a" }, "history"],
  ["was deleted", "history", "b", 30, { forgotten: true }, "whole"],
  ["has only stray rows", "auto", null, 30, { hasCheckpoints: false }, "whole"],
  ["may be starting", "auto", null, 0.5, { hasCheckpoints: false }, "history"],
  ["shows no root", "auto", null, 30, {}, "history"],
] as const)("a thread that %s, under %s", (_, remove, head, idleDays, more, removal) => {
  const thread = { facts: factsOf(head, idleDays), wrappedCheckpointId: null, forgotten: false, hasCheckpoints: true };
  expect(removalOf({ ...thread, ...more }, remove, now)).toBe(removal);
});

test.each([
  ["is idle long enough", "too-recent", 2, null, true],
  ["is busy", "too-recent", 0.5, null, false],
  ["rests after a restore", "too-recent", 2, ago(3), false],
  ["is kept for another reason", "state", 2, null, false],
] as const)("policy.trim and a thread that %s", (_, cause, idleDays, restoredAt, due) => {
  const { policy } = settingsSchema.parse({ policy: { trim: "1d" } });
  const catalog = { held: false, restoredAt, firstSeenAt: null };
  const thread = { schema: "public", facts: factsOf("b", idleDays), labels: {}, catalog };
  expect(isTrimDue(thread, decision(cause, ""), policy, now)).toBe(due);
});
