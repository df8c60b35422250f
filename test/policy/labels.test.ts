import fc from "fast-check";
import { expect, test } from "vitest";
import { addLabels } from "../../src/policy/labels.js";

test("adding labels loses none, and never changes the owner", () => {
  const label = fc.record({
    key: fc.constantFrom("user_id", "__proto__"),
    value: fc.constantFrom("a", "b", " c", ""),
    origin: fc.constantFrom("listed", "input", "answer", "other"),
    first: fc.constantFrom("1", "2", "3"),
  });
  fc.assert(
    fc.property(fc.array(label), fc.array(label), (first, second) => {
      const keys = ["user_id", "__proto__"];
      const before = addLabels(undefined, first, keys);
      const after = addLabels(before, second, keys);
      for (const key of keys) {
        const given = [...first, ...second]
          .filter((each) => each.key === key && each.value)
          .map(({ value }) => value.trim());
        expect(after.labels[key].toSorted()).toEqual([...new Set(given)].sort());
        if (before.owners[key] !== null)
          expect([after.owners[key], after.labels[key][0]]).toEqual([before.owners[key], before.owners[key]]);
      }
    }),
    { seed: 12 },
  );
});
