import { expect, test } from "vitest";
import { postgresBackend } from "../../src/queue/postgres.js";
import { onCleanup } from "../support/cleanup.js";
import { createDatabase } from "../support/postgres.js";

test("the queue refuses a Postgres that says it is older than 13", async () => {
  const db = await createDatabase();
  await db.admin("create function public.current_setting(text) returns text language sql as $$ select '120022' $$");
  await db.admin(`alter database ${db.name} set search_path = public, pg_catalog`);
  const backend = postgresBackend({ databaseUrl: db.adminUrl }, "COLDTHREAD_QUEUE_URL");
  onCleanup(() => backend.close());
  await expect(backend.prepare()).rejects.toMatchObject({
    code: "usage",
    message: expect.stringMatching(/needs Postgres 13 or later, and .* is 12/),
  });
});
