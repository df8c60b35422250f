import { expect, test } from "vitest";
import { redactThreadId } from "../../src/compliance/erase-thread.js";

test.each([
  ["7", "ticket 77 is about 7.", "ticket 77 is about [thread]."],
  ["a+b@mail.example", "from:A+B@mail.examples", "from:[thread]s"],
])("the id %s is taken out of a reason", (id, reason, expected) => {
  expect(redactThreadId(reason, id)).toBe(expected);
});
