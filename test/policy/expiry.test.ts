import fc from "fast-check";
import { expect, test } from "vitest";
import { decideExpiry } from "../../src/policy/decide.js";
import { matchLabels } from "../../src/policy/labels.js";

const now = new Date(100);
const time = fc.integer({ min: 0, max: 150 }).map((ms) => new Date(ms));
const thread = fc
  .array(fc.record({ archivedAt: time, retainUntil: time, back: fc.nat(3) }), { minLength: 1, maxLength: 6 })
  .map((all) =>
    all.map(({ back, ...times }, at) => ({
      ...times,
      generation: at + 1,
      parent: back > 0 && back <= at ? at + 1 - back : null,
    })),
  );

test("an archive is due exactly when nothing protects it", () => {
  const standing = fc.record({ held: fc.boolean(), continuedLive: fc.boolean(), since: time });
  fc.assert(
    fc.property(thread, standing, fc.nat(50), (generations, { held, continuedLive, since }, grace) => {
      const current = { generation: generations.length, since };
      const verdicts = decideExpiry(generations, { held, continuedLive, current }, grace, now);
      for (const { generation, archivedAt, retainUntil } of generations) {
        const isCurrent = generation === current.generation;
        const childStays = generations.some(
          (child) => child.parent === generation && verdicts.get(child.generation) !== "due",
        );
        const inGrace = +archivedAt + grace > +now || (isCurrent && +since + grace > +now);
        const stays = held || retainUntil >= now || inGrace || childStays || (isCurrent && continuedLive);
        expect(verdicts.get(generation) === "due").toBe(!stays);
      }
    }),
    { seed: 6, numRuns: 500 },
  );
});

test.each([
  [{ user: ["b", "a"], tenant: ["t"] }, [], "yes"],
  [{ user: ["a"], tenant: [] }, [], "unlabelled"],
  [{ user: ["b"], tenant: [] }, [], "no"],
  [{ user: ["b"], tenant: ["t"] }, ["user"], "unread"],
  [{ user: ["b"] }, ["tenant"], "no"],
  [{}, ["user", "tenant"], "unread"],
])("a filter against the labels %j, unread for %j, is %s", (labels, unread, expected) => {
  const owners = Object.fromEntries(Object.entries(labels).map(([key, values]) => [key, values.slice(0, 1)]));
  expect(matchLabels({ labels, unread, owners }, { user: "a", tenant: "t" })).toBe(expected);
});

test("a value from someone who only answered an approval does not say whose the thread is", () => {
  expect(matchLabels({ labels: { user: ["b"] }, unread: [], owners: {} }, { user: "a" })).toBe("unlabelled");
});
