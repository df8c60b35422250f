import fc from "fast-check";
import { expect, test, vi } from "vitest";
import {
  type ArchiveRecord,
  insertArchives,
  readArchives,
  recordIntact,
  unknownKeys,
} from "../../src/catalog/archives.js";
import { dropIntents, intentsUnder, recordIntents } from "../../src/catalog/intents.js";
import { noteLabels } from "../../src/catalog/labels.js";
import { countArchives } from "../../src/catalog/listing.js";
import { migrate } from "../../src/catalog/migrate.js";
import { shrinkCatalog } from "../../src/catalog/vacuum.js";
import { restore } from "../../src/index.js";
import { THREAD_STATES } from "../../src/settings/settings.js";
import { newArchiveKey, threadDigest } from "../../src/store/layout.js";
import { wrapperNotes } from "../support/catalog.js";
import { HOUR, testContext } from "../support/coldthread.js";
import { ALICE, BOB, site, sweep, thread } from "../support/people.js";
import { createDatabase } from "../support/postgres.js";

const hex = fc.uint8Array({ minLength: 32, maxLength: 32 }).map((bytes) => Buffer.from(bytes).toString("hex"));
const value = fc.constantFrom("ann", "bo", "", "null");
const byKey = <T>(values: fc.Arbitrary<T>) =>
  fc.dictionary(fc.constantFrom("user", "team"), values, { noNullPrototype: true });
/** Around 1970, and hours to decades apart. */
const time = fc
  .tuple(fc.integer({ min: -20, max: 20 }), fc.constantFrom(1, 8, 64, 512, 4096, 32_768))
  .map(([count, hours]) => new Date(count * hours * HOUR));

const labelled = fc.oneof(
  fc.record({
    labels: byKey(fc.uniqueArray(value)),
    owners: byKey(fc.option(value)),
    metadata: byKey(fc.option(value)),
  }),
  byKey(fc.option(value)).map((owners) => ({
    owners,
    metadata: owners,
    labels: Object.fromEntries(Object.entries(owners).map(([key, owner]) => [key, owner === null ? [] : [owner]])),
  })),
);

const fields = fc.record({
  generation: fc.constantFrom(1, 2, 1_234_567),
  parent: fc.option(fc.nat()),
  needsParent: fc.boolean(),
  kind: fc.constantFrom("whole", "copy", "trim", "another"),
  state: fc.constantFrom(...THREAD_STATES),
  versionId: fc.option(fc.string()),
  storedBytes: fc.maxSafeNat(),
  sourceBytes: fc.maxSafeNat(),
  sha256: fc.oneof(hex, fc.constant("")),
  contentDigest: hex,
  rows: fc.record({ checkpoints: fc.nat(), checkpoint_blobs: fc.nat(), checkpoint_writes: fc.nat() }),
  headCheckpointId: fc.option(
    fc.oneof(
      fc.uuid(),
      fc.string(),
      fc.uuid().map((id) => id.toUpperCase()),
    ),
  ),
  firstActivity: fc.option(time),
  lastActivity: fc.option(time),
  archivedAt: time,
  retainUntil: time,
});

const RECORDS: ArchiveRecord[] = fc
  .sample(fc.tuple(fields, labelled, fc.boolean()), { seed: 1, numRuns: 600 })
  .map(([some, labels, encrypted], index) => {
    const threadId = String(index).padStart(3, "0");
    // A rebuild may give an archive another number than its key has.
    const key = newArchiveKey(threadDigest("", "public", threadId), index % 5 ? some.generation : 7, encrypted);
    return { ...some, ...labels, schema: "public", threadId, key, formatVersion: 1 };
  });

async function catalogOf(records: ArchiveRecord[]) {
  const { db } = testContext(await createDatabase());
  await migrate(db);
  await insertArchives(db, records);
  return db;
}

test("any record comes back as it was given, and is found by its key, its labels and its period", async () => {
  const db = await catalogOf(RECORDS);
  const ids = RECORDS.map(({ threadId }) => threadId);
  expect(await readArchives(db, "public", ids)).toEqual(RECORDS);

  const keys = RECORDS.map(({ key }) => key);
  expect(await unknownKeys(db, [...keys, `${keys[0]}x`, "short"])).toHaveLength(2);

  for (const user of ["ann", "null"]) {
    const expected = RECORDS.filter(({ labels }) => labels.user?.includes(user));
    expect(await countArchives(db, { where: { user } })).toBe(expected.length);
  }

  for (const { since, until } of fc.sample(fc.record({ since: time, until: time }, { requiredKeys: [] }), {
    seed: 2,
  })) {
    const expected = RECORDS.filter(
      ({ firstActivity: first, lastActivity: last }) =>
        (!since || (last && last >= since)) && (!until || (first && first < until)),
    );
    expect(await countArchives(db, { since, until })).toBe(expected.length);
  }
});

// Whether a row then stays on its page depends on the server's other transactions. bench/catalog.ts measures that.
test("checks are recorded one row of a page at a time", async () => {
  const db = await catalogOf(RECORDS);
  const read = (column: string) =>
    db.query(`select ${column} as value from coldthread.packed_archives order by thread_id`);
  await db.query("update coldthread.archives set damage = 'old' where thread_id = '000'");
  const pages = await read("(ctid::text::point)[0]");
  const [{ now }] = await db.query("select now()::text");
  await recordIntact(db, RECORDS);
  expect(await db.query("select from coldthread.archives where checked_at < $1 or damage is not null", [now])).toEqual(
    [],
  );
  const writers = (await read("xmin::text")).map(({ value }) => value);
  expect(new Set(writers.map((writer, index) => `${writer} ${pages[index].value}`)).size).toBe(RECORDS.length);
  expect(new Set(writers).size).toBeLessThan(30);
});

test("a wrapper's notes leave with the thread's rows and come back with them, so it is taken whole again", async () => {
  const { db, context, app } = await site();
  const { say, answer, bare } = await app();
  await say("t", "a refund, please", ALICE);
  await answer("t", "yes", BOB);
  const labels = { labels: { user_id: ["alice", "bob"] }, owners: { user_id: ["alice"] } };
  for (let round = 0; round < 2; round++) {
    await sweep(context);
    expect(await thread(context, "t")).toMatchObject({ ...labels, status: "archived" });
    expect(await wrapperNotes(db)).toEqual([]);
    await restore(context, { all: true });
    expect(await wrapperNotes(db)).toMatchObject([{ labels: [{ value: "alice" }, { value: "bob" }] }]);
  }
  await bare.say("t", "no wrapper wrote this");
  await sweep(context);
  expect(await thread(context, "t")).toMatchObject({ ...labels, status: "trimmed" });
});

test("a wrapper's notes stay if the archive lacks one of their labels", async () => {
  const { db, context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  await noteLabels(context.db, "public", [
    { threadId: "t", labels: [{ key: "user_id", value: "of a deleted chat", origin: "input", first: "0" }] },
  ]);
  await sweep(context);
  expect(await thread(context, "t")).toMatchObject({ status: "archived" });
  expect(await wrapperNotes(db)).toHaveLength(1);
});

test("a table that has been emptied gives back the room of its index, unless it is in use", async () => {
  const db = await catalogOf([]);
  const size = async () => (await db.query("select pg_indexes_size('coldthread.intents')::int as bytes"))[0].bytes;
  const keys = RECORDS.flatMap(({ key }) => [key, `${key}2`]);
  await recordIntents(db, keys);
  await dropIntents(db, keys);
  // Other databases' transactions can keep the dead rows from a vacuum for a moment.
  await vi.waitUntil(async () => {
    await db.query("vacuum coldthread.intents");
    return (await db.query("select where pg_relation_size('coldthread.intents') = 0")).length > 0;
  }, 60_000);
  const full = await size();
  await db.transaction(async (tx) => {
    await intentsUnder(tx, "threads/");
    await shrinkCatalog(db, ["intents"]);
  });
  expect(await size()).toBeGreaterThanOrEqual(full);
  await shrinkCatalog(db, ["intents"]);
  expect(await size()).toBeLessThan(full / 10);
});
