import { archive, createContext, loadSettings, NotFoundError, replay, restore, type SweepReport } from "coldthread";

const context = createContext(loadSettings({ overrides: { policy: { finished: "30d" } } }), { actor: "consumer" });
try {
  const swept: SweepReport = await archive(context, { olderThan: 0, threadIds: ["b"] });
  const { messages } = await replay(context, "b");
  const { restored } = await restore(context, { threadIds: ["b"] });
  const missing = await replay(context, "nobody").catch((error) => error instanceof NotFoundError);
  console.log(JSON.stringify({ archived: swept.archived, said: messages[0]?.content, restored, missing }));
} finally {
  await context.close();
}

export async function typesAreNotAny(): Promise<void> {
  // @ts-expect-error
  await archive(context, { limit: "ten" });
  // @ts-expect-error
  loadSettings({ overrides: { polcy: {} } });
}
