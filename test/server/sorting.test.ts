import { expect, test } from "vitest";
import { placeHold, restore } from "../../src/index.js";
import { ALICE, site, sweep } from "../support/people.js";
import { startServer } from "../support/serving.js";

test("threads and holds are sorted by date, and holds searched, across pages of any size", async () => {
  const { context, app } = await site({ schemas: ["public", "other"] });
  const [main, other] = [await app(), await app("other")];
  const written = ["m-whole", "z-live", "a-trimmed", "q-other", "b-whole", "k-restored", "c-live", "y-other"];
  for (const id of written) {
    const agent = id.endsWith("other") ? other : id.endsWith("trimmed") ? main.bare : main;
    await agent.say(id, "hello", id < "l" ? ALICE : {});
  }
  await sweep(context, "m-whole", "a-trimmed", "q-other", "b-whole", "k-restored");
  await restore(context, { threadIds: ["k-restored"] });
  const { admin } = await startServer(context, { workers: false });
  const all = async (path: string, limit: number) => {
    const items = [];
    for (let cursor = ""; ; ) {
      const { body } = await admin.get(`/api/v1/${path}&limit=${limit}${cursor && `&cursor=${cursor}`}`);
      items.push(...body.items.map((item) => item.threadId ?? item.case));
      cursor = body.nextCursor;
      if (!cursor) return items;
    }
  };
  for (const limit of [1, 3, 8]) {
    expect(await all("threads?order=oldest", limit)).toEqual(written);
    expect(await all("threads?order=newest", limit)).toEqual(written.toReversed());
  }
  expect(await all("threads?order=newest&status=archived", 1)).toEqual(["b-whole", "q-other", "m-whole"]);
  expect(await all("threads?order=oldest&where=user_id=alice", 3)).toEqual(["b-whole", "k-restored", "c-live"]);

  const held = ["z-live", "c-live", "m-whole"];
  for (const id of held)
    await placeHold(context, { threadIds: [id], case: `LIT-${id[0]}`, reason: `100% of ${id[2]}` });
  await placeHold(context, { schema: "public", where: { user_id: "Zoë" }, case: "AUDIT", reason: "asked" });
  expect(await all("holds?order=oldest", 1)).toEqual([...held, "AUDIT"]);
  expect(await all("holds?order=newest&search=lit-", 2)).toEqual(held.toReversed());
  expect(await all("holds?search=%25+OF+L", 1)).toEqual(["c-live", "z-live"]);
  expect(await all("holds?search=user_id=zo", 1)).toEqual(["AUDIT"]);
  expect(await all("holds?search=L_T", 1)).toEqual([]);
});
