// coldthread's side of the tests in python/tests, whose conftest.py starts this and sends one JSON line for each order.

import { renameSync } from "node:fs";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import * as library from "../../src/index.js";
import { take } from "../langgraph/support.js";
import { cleanUp, onCleanup } from "../support/cleanup.js";
import { collect, testContext } from "../support/coldthread.js";
import { isolateEnvironment } from "../support/environment.js";
import { startPostgres, toProblem } from "../support/internals.js";
import { createDatabase } from "../support/postgres.js";
import { keptServers, servers, useServers } from "../support/servers.js";

async function ownPostgres() {
  const postgres = await startPostgres();
  onCleanup(() => postgres.destroy());
  return { postgres, missing: {} };
}

/** A database with a store, a catalog and a `serve`. */
async function openSite(settings: library.SettingsInput) {
  const db = await createDatabase();
  const context = testContext(db, { ...settings, policy: { remove: "auto", ...settings.policy } });
  let server = await library.serve(context, { workers: false });
  onCleanup(() => server.close());
  const { token } = await library.addToken(context, { name: "bot", roles: ["application"] });
  const folder = fileURLToPath(context.settings.store ?? "");
  const operations = {
    ...library,
    take,
    async goDown() {
      await server.close();
      renameSync(folder, `${folder}.away`);
    },
    async comeBack() {
      renameSync(`${folder}.away`, folder);
      server = await library.serve(context, { workers: false, port: Number(new URL(server.url).port) });
    },
  };
  return { context, operations, facts: { ...db, folder, serve: { url: server.url, token } } };
}

useServers(keptServers() ?? (await ownPostgres()));
isolateEnvironment(process.env, servers());
const sites: Awaited<ReturnType<typeof openSite>>[] = [];

async function carryOut({ site, name, args }: { site?: number; name: string; args: unknown[] }) {
  if (site === undefined) {
    const opened = await openSite(args[0]);
    return { site: sites.push(opened) - 1, ...opened.facts };
  }
  const { context, operations } = sites[site];
  const result = await operations[name](context, ...args);
  return result?.[Symbol.asyncIterator] ? collect(result) : result;
}

for await (const line of createInterface(process.stdin)) {
  const answer = await carryOut(JSON.parse(line)).then(
    (value) => ({ value }),
    (error) => ({ error: toProblem(error).message }),
  );
  console.log(JSON.stringify(answer));
}
await cleanUp();
