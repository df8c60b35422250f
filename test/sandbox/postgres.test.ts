import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { expect, test } from "vitest";
import { probePostgres } from "../../src/cli/demo/postgres.js";
import { onCleanup } from "../support/cleanup.js";
import { startCli } from "../support/cli.js";
import { withClient } from "../support/cluster.js";
import { startPostgres } from "../support/launch/postgres.js";
import { createDatabase } from "../support/postgres.js";

test("Postgres serves TLS, keeps its rows through a crash and a restart, and leaves nothing", async () => {
  const server = await startPostgres({ tls: true, durable: true });
  onCleanup(() => server.destroy());
  const db = await createDatabase({ clusterUrl: server.url });
  await db.query("CREATE TABLE t AS SELECT 1 AS n");

  const { rows } = await withClient(`${db.url}?sslmode=verify-full&sslrootcert=${server.certificateFile}`, (client) =>
    client.query("SELECT ssl, current_setting('fsync') AS fsync FROM pg_stat_ssl WHERE pid = pg_backend_pid()"),
  );
  expect(rows).toEqual([{ ssl: true, fsync: "on" }]);

  await server.kill();
  await expect(db.query("SELECT")).rejects.toThrow("ECONNREFUSED");
  await server.start();
  await server.restart();
  expect(await db.query("SELECT n FROM t")).toEqual([{ n: 1 }]);

  await server.destroy();
  expect(existsSync(dirname(server.logFile))).toBe(false);
});

test("a server that cannot start is reported with its own words", async () => {
  await expect(startPostgres({ settings: { no_such_setting: 1 } })).rejects.toThrow(/did not start.*no_such_setting/);
});

test("a process that is terminated takes its Postgres with it", async () => {
  const script = `
    const { startDemoPostgres } = await import("${new URL("../../dist/src/cli/demo/postgres.js", import.meta.url)}");
    const { url, server: { logFile } } = await startDemoPostgres();
    console.log(JSON.stringify({ url, logFile }));`;
  const owner = startCli([], {}, { nodeArgs: ["--input-type=module", "--eval"], main: script });
  await owner.waitForOutput("logFile");
  const { url, logFile } = (await owner.stop("SIGTERM")).json<{ url: string; logFile: string }>();
  expect(existsSync(dirname(logFile))).toBe(false);
  await expect(probePostgres(url)).rejects.toThrow();
});
