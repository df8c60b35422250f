import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { readCheckpointLabels } from "../../src/checkpoints/labels.js";
import { readLayout } from "../../src/checkpoints/layout.js";
import { measureThreads } from "../../src/checkpoints/measure.js";
import { type ScanOptions, scanThreadIds } from "../../src/checkpoints/scan.js";
import { type ReadStateOptions, readThreadStates } from "../../src/checkpoints/state.js";
import { Database } from "../../src/db/database.js";
import { onCleanup } from "../support/cleanup.js";
import { createDatabase, type TestDatabase } from "../support/postgres.js";

/** The three readers, as coldthread's own role. The layout is read anew at each call. */
export function readersOf(database: TestDatabase, schema = "public") {
  const db = new Database({ databaseUrl: database.url }, { lockTimeout: 5000, statementTimeout: 30_000 });
  onCleanup(() => db.close());
  const layout = () => readLayout(db, schema);
  const pages = async (options?: ScanOptions) => {
    const found = [];
    for await (const page of scanThreadIds(db, await layout(), options)) found.push(page);
    return found;
  };
  const survey = async (ids: string[], options: Partial<ReadStateOptions> = {}) => {
    const tables = await layout();
    return db.transaction((tx) => readThreadStates(tx, tables, ids, options), { snapshot: true });
  };
  const labels = async (id: string, keys: string[]) =>
    (await readCheckpointLabels(db, await layout(), [id], keys)).get(id)?.found ?? [];
  const measure = async (ids: string[]) => measureThreads(db, await layout(), ids);
  const states = async () => {
    const facts = await survey((await pages()).flat());
    return Object.fromEntries(facts.map(({ threadId, state }) => [threadId, state]));
  };
  return { db, layout, pages, survey, labels, measure, states };
}

/** Empty tables made by the real saver. */
export async function emptyTables() {
  const database = await createDatabase();
  const saver = PostgresSaver.fromConnString(database.ownerUrl);
  onCleanup(() => saver.end());
  await saver.setup();
  return { ...database, ...readersOf(database), saver };
}

/** A UUIDv6 of that time. */
export function idAt(time: string | number) {
  const ticks = (BigInt(new Date(time).getTime()) * 10_000n + 0x01b21dd213814000n).toString(16).padStart(15, "0");
  return `${ticks.slice(0, 8)}-${ticks.slice(8, 12)}-6${ticks.slice(12)}-8000-000000000000`;
}

export const NOON = "2026-03-01T12:00:00.000Z";
export const LATER = "2026-03-02T12:00:00.000Z";

/** Rows written by hand, for what no runtime here produces. With no changes, a checkpoint is a finished thread's. */
export function rowWriter({ query }: Pick<TestDatabase, "query">) {
  return {
    checkpoint(thread: string, changes: object = {}, { id = idAt(NOON), ns = "", metadata = {} as unknown } = {}) {
      const body = { v: 4, id, ts: NOON, channel_versions: {}, versions_seen: {}, ...changes };
      return query(
        "insert into checkpoints (thread_id, checkpoint_ns, checkpoint_id, checkpoint, metadata) values ($1, $2, $3, $4, $5)",
        [thread, ns, id, JSON.stringify(body), JSON.stringify(metadata)],
      );
    },
    blob(thread: string, channel: string, type: string, blob: Uint8Array | string) {
      return query("insert into checkpoint_blobs values ($1, '', $2, '1', $3, $4)", [
        thread,
        channel,
        type,
        Buffer.from(blob),
      ]);
    },
    write(thread: string, channel: string, { id = idAt(NOON), ns = "", task = "task", idx = 0 } = {}) {
      return query(
        `insert into checkpoint_writes (thread_id, checkpoint_ns, checkpoint_id, task_id, idx, channel, type, blob)
         values ($1, $2, $3, $4, $5, $6, 'json', 'null')`,
        [thread, ns, id, task, idx, channel],
      );
    },
  };
}
