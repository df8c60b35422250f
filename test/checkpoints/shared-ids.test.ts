import { expect, test } from "vitest";
import { readLayout, refuseSharedIds } from "../../src/checkpoints/layout.js";
import { testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";

const KEY = "thread_id, checkpoint_ns, checkpoint_id";

test("only a key that lets conversations share an id is refused", async () => {
  const { db } = await databaseWith();
  const context = testContext(db);
  await db.query("alter table checkpoints rename to stock");
  const index = (columns: string) => `); create unique index on checkpoints (${columns})`;
  const cases: [string | null, string][] = [
    ["org", `, org text, primary key (org, ${KEY}))`],
    ["org", `, org uuid default current_setting('app.org')::uuid, at date, primary key (${KEY}, org, at))`],
    ["org", `, org text${index(`${KEY}, coalesce(org, '')`)}`],
    ["org", `, org text${index(`${KEY}, org`)}; create unique index on checkpoints (${KEY}) where org is null`],
    ["org", ", org int) partition by range (org)"],
    ["metadata", index(`${KEY}, (metadata->>'org')`)],
    ["metadata", `, org text generated always as (metadata->>'org') stored, primary key (${KEY}, org))`],
    [null, `, id serial primary key, org text, unique (${KEY}))`],
    [null, ", id text primary key)"],
    [null, `, id int generated always as identity, primary key (${KEY}, id))`],
    [null, ", id text, primary key (id, thread_id)) partition by hash (thread_id)"],
    [null, `, org text, primary key (${KEY}), unique (org, ${KEY}))`],
    [null, `, org text, primary key (${KEY}) include (org))`],
    [null, index("thread_id, md5(checkpoint_ns), checkpoint_id")],
    [null, `, at timestamptz, primary key (${KEY}, at)) partition by range (at)`],
    [null, `, at bigint default extract(epoch from now()), primary key (${KEY}, at)) partition by range (at)`],
  ];
  for (const [column, rest] of cases) {
    await db.query(`drop table if exists checkpoints; create table checkpoints (like stock ${rest}`);
    const said = await refuseSharedIds(context.db, await readLayout(context.db, "public")).catch(String);
    expect([rest, said]).toEqual([rest, column ? expect.stringContaining(`has "${column}" in`) : undefined]);
  }
});
