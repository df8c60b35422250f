import { CreateMultipartUploadCommand, ListMultipartUploadsCommand } from "@aws-sdk/client-s3";
import { expect, test } from "vitest";
import { recordIntents } from "../../src/catalog/intents.js";
import { removeAbandonedUploads } from "../../src/core/finish-uploads.js";
import { archive, init, show } from "../../src/index.js";
import { newArchiveKey } from "../../src/store/object-names.js";
import { putBytes } from "../../src/store/small-objects.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { archiveKeys } from "../support/objects.js";
import { createDatabase } from "../support/postgres.js";
import { abandonUpload, ageIntents } from "../support/recovery.js";
import { hasServer, s3Target } from "../support/stores.js";

const someKey = () => newArchiveKey("0".repeat(64), 1);

test("removes an abandoned upload once it is old, and neither a pinned object nor a stranger", async () => {
  const { db } = await databaseWith("abandoned", "pinned");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, threadIds: ["pinned"] });
  await abandonUpload(context, "abandoned");
  const [stranger, pinned] = [someKey(), (await show(context, "pinned")).key];
  await putBytes(await context.store(), stranger, Buffer.from("not ours"));
  await recordIntents(context.db, [pinned]);

  expect(await removeAbandonedUploads(context)).toBe(0);
  expect(await archiveKeys(context)).toHaveLength(3);
  await ageIntents(context);
  expect(await archive(context)).toMatchObject({ leftovers: 1 });
  expect(await archiveKeys(context)).toEqual([stranger, pinned].sort());
  expect(await context.db.query("table coldthread.intents")).toEqual([]);
});

test.skipIf(!hasServer("seaweedfs"))("aborts its own unfinished multipart uploads, and no others", async () => {
  const { url, env, client, bucket: Bucket, prefix } = s3Target();
  const context = testContext(await createDatabase(), { store: url }, env);
  await init(context);
  const [ours, theirs] = [someKey(), someKey()];
  for (const key of [ours, theirs]) {
    await client.send(new CreateMultipartUploadCommand({ Bucket, Key: `${prefix}/${key}` }));
  }
  await recordIntents(context.db, [ours]);
  await ageIntents(context);

  expect(await removeAbandonedUploads(context)).toBe(1);
  const { Uploads = [] } = await client.send(new ListMultipartUploadsCommand({ Bucket, Prefix: prefix }));
  expect(Uploads.map(({ Key }) => Key)).toEqual([`${prefix}/${theirs}`]);
});
