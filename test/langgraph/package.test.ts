import { fileURLToPath } from "node:url";
import { expect, test, vi } from "vitest";
import { archive } from "../../src/index.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf } from "../support/coldthread.js";
import { applicationWith, wrap } from "./support.js";

const script = (name: string) => fileURLToPath(new URL(name, import.meta.url));

test("with no options it reads the environment, and keeps no process alive", async () => {
  const { db, context } = await applicationWith("a");
  await archive(context, EVERYTHING);
  const env = { ...envOf(context), APPLICATION_URL: db.ownerUrl };
  const result = await runCli([], env, { main: script("returning-user.mjs") });
  expect(result).toMatchObject({ code: 0, stderr: "" });
  expect(result.json()).toEqual({ said: "hello from a", keepingAlive: [] });
});

test("`close` ends coldthread's connections, and `end` the saver's too", async () => {
  const { db, saver, context, plain } = await applicationWith("a");
  await archive(context, EVERYTHING);
  const wrapped = wrap(saver, context, { databaseUrl: db.adminUrl });
  const own = () =>
    db.admin("select from pg_stat_activity where datname = $1 and usename = user and pid <> pg_backend_pid()", [
      db.name,
    ]);
  await wrapped.getTuple(plain.config("a"));
  expect(await own()).not.toEqual([]);
  await wrapped.close();
  await expect.poll(own, { timeout: 5000 }).toEqual([]);
  expect(await plain.transcript("a")).toHaveLength(2);

  const ended = vi.spyOn(saver, "end").mockResolvedValue();
  await wrapped.end();
  expect(ended).toHaveBeenCalledOnce();
});

test("`coldthread` loads without LangGraph, and only `coldthread/langgraph` asks for it", async () => {
  const result = await runCli([], {}, { main: script("without-langgraph.mjs") });
  expect(result.json()).toEqual({ coldthread: "loaded", "coldthread/langgraph": "@langchain/langgraph-checkpoint" });
});
