import { HumanMessage } from "@langchain/core/messages";
import { Command } from "@langchain/langgraph";
import { PostgresStore } from "@langchain/langgraph-checkpoint-postgres/store";
import { archive, type Context, init, type Selection, type SettingsInput, threads } from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { onCleanup } from "./cleanup.js";
import { collect, EVERYTHING, testContext } from "./coldthread.js";
import { openSaver, supportAgent } from "./conversations.js";
import { createDatabase, type TestDatabase } from "./postgres.js";

/** A site with the default removal. `app(schema)` is wrapped, and passes its labels as LangGraph's docs do. */
export async function site(settings: SettingsInput = {}, env = process.env) {
  const db = await createDatabase();
  const context = testContext(db, { ...settings, policy: { remove: "auto", ...settings.policy } }, env);
  const app = async (schema = "public") => {
    const saver = await openSaver(db, schema);
    await init(context);
    const wrapped = wrap(saver, context, { retention: settings.retention }, env);
    const talkTo = (agent: ReturnType<typeof supportAgent>) => {
      const run = (input: unknown, thread_id: string, labels: object) =>
        agent.graph.invoke(input, { configurable: { thread_id, ...labels } });
      return {
        ...agent,
        say: (id: string, text: string, labels = {}) => run({ messages: [new HumanMessage(text)] }, id, labels),
        answer: (id: string, resume: string, labels = {}) => run(new Command({ resume }), id, labels),
      };
    };
    return { ...talkTo(supportAgent(wrapped)), saver, wrapped, bare: talkTo(supportAgent(saver)) };
  };
  return { db, context, app };
}

export const sweep = (context: Context, ...threadIds: string[]) =>
  archive(context, { ...EVERYTHING, threadIds: threadIds.length > 0 ? threadIds : undefined });
export const trim = (context: Context, ...threadIds: string[]) =>
  archive(context, { ...EVERYTHING, mode: "trim", threadIds });

export async function names(context: Context, selection: Selection = {}) {
  return (await collect(threads(context, selection)))
    .map(({ schema, threadId }) => (schema === "public" ? threadId : `${schema}/${threadId}`))
    .sort();
}

export async function thread(context: Context, threadId: string) {
  return (await collect(threads(context, { threadIds: [threadId] })))[0];
}

export const ALICE = { user_id: "alice" };
export const BOB = { user_id: "bob" };

/** A promise that a test resolves. */
export function gate() {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { open, opened };
}

/** LangGraph's own store, with a memory for each of three people whose ids begin alike. Call it for what is left. */
export async function remember(db: TestDatabase, schema = "public") {
  const store = PostgresStore.fromConnString(db.ownerUrl, { schema });
  // Taking a backup ends its connections.
  store.core.pool.on("error", () => {});
  onCleanup(() => store.stop());
  await store.setup();
  for (const user of ["alice", "alice2", "bob"])
    await store.put(["memories", user], "iban", { text: `IBAN of ${user}.` });
  await store.put(["memories", "alice", "deep"], "note", { text: "IBAN of alice." });
  const left = async () =>
    (await db.query(`select namespace_path from ${schema}.store order by 1`)).map((row) => row.namespace_path);
  return Object.assign(left, { put: (...namespace: string[]) => store.put(namespace, "new", { text: "New." }) });
}
