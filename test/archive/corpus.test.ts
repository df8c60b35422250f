import { expect, test } from "vitest";
import { archive, restore, verify } from "../../src/index.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { dumpRows } from "../support/postgres.js";
import { hasServer, s3Target } from "../support/stores.js";

const EMPTY = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };

test.skipIf(!hasServer("seaweedfs")).each(CORPUS_NAMES)("%s goes to S3 and comes back identical", async (name) => {
  const db = await loadCorpus(name);
  const threads = expectedThreads(name);
  const schemas = [...new Set(threads.map((thread) => thread.schema))];
  const dump = () => Promise.all(schemas.map((schema) => dumpRows(db, schema)));
  const before = await dump();
  const context = testContext(db, { store: s3Target().url, schemas, limits: { batchThreads: 20 } });

  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: threads.length, skipped: 0, failures: [] });
  expect(await dump()).toEqual(schemas.map(() => EMPTY));
  expect(await verify(context)).toMatchObject({ checked: threads.length, damaged: 0 });

  for (const schema of schemas) {
    const restored = threads.filter((thread) => thread.schema === schema).length;
    expect(await restore(context, { schema, all: true })).toMatchObject({ restored, failures: [] });
  }
  expect(await dump()).toEqual(before);
});
