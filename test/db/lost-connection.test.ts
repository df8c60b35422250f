import type pg from "pg";
import { expect, test } from "vitest";
import { Database } from "../../src/db/database.js";
import { postgresBackend } from "../../src/queue/postgres.js";
import { onCleanup } from "../support/cleanup.js";
import { createDatabase } from "../support/postgres.js";

// A pool does not listen to a client that it has lent, and an error that nobody hears ends the process.
test.each(["the queue's", "the operations'"])("a lent connection of %s pool may be terminated", async (whose) => {
  const db = await createDatabase();
  const queue = postgresBackend({ databaseUrl: db.url }, "COLDTHREAD_QUEUE_URL");
  const database = new Database({ databaseUrl: db.url }, { lockTimeout: 1000, statementTimeout: 1000 });
  onCleanup(() => Promise.all([queue.close(), database.close()]));
  const pool: pg.Pool = whose === "the queue's" ? queue.connection : Reflect.get(database, "pool");
  const client = await pool.connect();
  const ended = new Promise((resolve) => client.once("end", resolve));
  const listeners = client.listenerCount("error");
  await db.admin("select pg_terminate_backend($1)", [Reflect.get(client, "processID")]);
  if (listeners > 0) await ended;
  client.release(listeners === 0);
  expect(listeners).toBeGreaterThan(0);
  expect((await pool.query("select 1 as one")).rows).toEqual([{ one: 1 }]);
});
