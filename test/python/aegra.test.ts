import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { addToken } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { DEFAULT_REMOVAL, envOf, testContext } from "../support/coldthread.js";
import { wholeDump } from "../support/compliance.js";
import { freePort, LOOPBACK, privateFolder, ServerProcess } from "../support/internals.js";
import { pythonEnvironment } from "../support/launch/python.js";
import { archiveKeys } from "../support/objects.js";
import { createDatabase, dumpRows, type TestDatabase } from "../support/postgres.js";
import { clientOf, startServer } from "../support/serving.js";
import { findTool, requireTool } from "../support/tools.js";

const NONE = "approval: none needed";
const SETTINGS = fileURLToPath(new URL("../../config/aegra.yaml", import.meta.url));

/** The real server. It exports no telemetry unless it is given a target, and sees none of this process's settings. */
async function startAegra(db: TestDatabase, config: "stock" | "wrapped", env = {}) {
  const port = await freePort();
  const url = `http://${LOOPBACK}:${port}`;
  const server = new ServerProcess({
    name: "Aegra",
    program: requireTool("python"),
    args: ["-m", "uvicorn", "aegra_api.main:app", "--host", LOOPBACK, "--port", `${port}`],
    env: {
      ...{ PYTHONPATH: pythonEnvironment().PYTHONPATH, PYTHONUTF8: "1", DATABASE_URL: db.ownerUrl, ...env },
      ...{ OTEL_TARGETS: "", OTEL_SDK_DISABLED: "true", LANGSMITH_TRACING: "false", REDIS_BROKER_ENABLED: "false" },
      AEGRA_CONFIG: fileURLToPath(new URL(`aegra/${config}.json`, import.meta.url)),
    },
    folder: privateFolder("aegra"),
    probe: () => fetch(`${url}/live`),
  });
  onCleanup(() => server.destroy());
  await server.launch();

  const as = (user: string) => {
    const client = clientOf({ url }, { "x-user": user, "content-type": "application/json" });
    const send = async (method: string, path: string, body?: object) => {
      const answer = await client.send(method, path, body);
      expect(answer.status, answer.bytes.toString()).toBeLessThan(300);
      return answer.body;
    };
    const run = async (id: string, given: object) =>
      (await send("POST", `/threads/${id}/runs/wait`, { assistant_id: "support", ...given })).messages;
    return {
      send,
      say: (id: string, text: string) => run(id, { input: { messages: [text] } }),
      answer: (id: string, resume: string) => run(id, { command: { resume } }),
      transcript: async (id: string) => (await send("GET", `/threads/${id}/state`)).values.messages,
      async start(text: string) {
        const { thread_id } = await send("POST", "/threads", { thread_id: randomUUID() });
        await run(thread_id, { input: { messages: [text] } });
        return thread_id;
      },
    };
  };
  return { alice: as("alice"), bob: as("bob"), stop: () => server.destroy() };
}

test.skipIf(!findTool("python"))(
  "Aegra's users keep their chats, stock or wrapped, and one of them can be erased",
  async () => {
    const db = await createDatabase();
    const context = testContext(db, DEFAULT_REMOVAL);
    const coldthread = (...args: string[]) =>
      runCli([...args, "--json"], { ...envOf(context), COLDTHREAD_REMOVE: undefined });
    const sweep = async (...args: string[]) => (await coldthread("archive", "--older-than", "0s", ...args)).json();
    const onAegra = async (...args: string[]) =>
      (await coldthread("doctor", ...args)).json().checks.filter(({ name }) => /agent server|erasure/.test(name));

    const stock = await startAegra(db, "stock");
    const [old, waiting, bobs] = [
      await stock.alice.start("IBAN-ALICE one"),
      await stock.alice.start("IBAN-ALICE refund"),
      await stock.bob.start("IBAN-BOB one"),
    ];
    for (const user of ["alice", "bob"] as const) {
      const item = { namespace: ["notes"], key: "iban", value: { text: `IBAN-${user.toUpperCase()} noted` } };
      await stock[user].send("PUT", "/store/items", item);
    }
    await stock.alice.send("POST", "/threads", { metadata: { title: "IBAN-ALICE, and never a run" } });
    expect(await sweep("--include", "all")).toMatchObject({ archived: 3, trimmed: 3 });
    expect(await stock.alice.transcript(old)).toEqual(["IBAN-ALICE one", NONE]);
    expect(await stock.alice.answer(waiting, "yes")).toEqual(["IBAN-ALICE refund", "approval: yes"]);
    expect(await stock.bob.say(bobs, "two")).toEqual(["IBAN-BOB one", NONE, "two", NONE]);
    await stock.stop();
    expect(await onAegra()).toContainEqual(
      expect.objectContaining({ status: "warning", hint: expect.stringContaining("config/aegra.yaml") }),
    );
    expect(await onAegra("--config", SETTINGS)).toMatchObject([{ name: "agent server", status: "ok" }]);

    const { url } = await startServer(context, { workers: false });
    const { token } = await addToken(context, { name: "aegra", roles: ["application"] });
    const { alice, bob } = await startAegra(db, "wrapped", { COLDTHREAD_URL: url, COLDTHREAD_TOKEN: token });
    const [fresh, deleted] = [await alice.start("IBAN-ALICE fresh"), await alice.start("IBAN-ALICE deleted")];
    await bob.say(bobs, "three");
    expect(await sweep("--config", SETTINGS)).toMatchObject({ archived: 4, trimmed: 1 });
    for (const id of [fresh, bobs]) expect((await dumpRows(db, "public", id)).checkpoints).toEqual([]);
    expect(await bob.say(bobs, "four")).toHaveLength(8);
    expect(await alice.send("POST", `/threads/${old}/history`, { limit: 10 })).toHaveLength(4);
    await alice.send("DELETE", `/threads/${deleted}`);
    expect((await coldthread("show", deleted)).json()).toMatchObject({ status: "forgotten" });

    const erasure = ["erase", "--where", "user_id=alice", "--reason", "asked", "--override-retention", "--yes"];
    const erased = await coldthread(...erasure, "--config", SETTINGS);
    expect(erased.code, erased.stdout + erased.stderr).toBe(0);
    const dump = await wholeDump(db);
    for (const text of ["IBAN-ALICE", Buffer.from("IBAN-ALICE").toString("hex")]) expect(dump).not.toContain(text);
    expect(dump).toContain("IBAN-BOB noted");
    expect(await archiveKeys(context)).toHaveLength((await coldthread("show", bobs)).json().generations.length);
    expect(await bob.transcript(bobs)).toHaveLength(8);
  },
  400_000,
);
