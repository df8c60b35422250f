import { randomBytes } from "node:crypto";
import { readdirSync, utimesSync, writeFileSync } from "node:fs";
import { CreateMultipartUploadCommand, ListMultipartUploadsCommand } from "@aws-sdk/client-s3";
import { expect, type MockInstance, test, vi } from "vitest";
import { archive, init, show } from "../../src/index.js";
import { ageIntents, intendedKeys } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { ARCHIVE_KEY, aroundStatement, aroundStore } from "../support/interference.js";
import { intendUploads } from "../support/internals.js";
import { archiveKeys, pathOf, putObject } from "../support/objects.js";
import { abandonUpload } from "../support/recovery.js";
import { hasServer, s3Target } from "../support/stores.js";

const someKey = () => `threads/00/${"0".repeat(64)}/000001-${randomBytes(8).toString("hex")}.tar.zst`;

test("removes an abandoned upload once it is old, and neither a pinned object nor a stranger", async () => {
  const { db } = await databaseWith("abandoned", "pinned");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, threadIds: ["pinned"] });
  await abandonUpload(context, "abandoned");
  const [stranger, pinned] = [someKey(), (await show(context, "pinned")).key];
  await putObject(context, stranger, Buffer.from("not ours"));
  await intendUploads(context, [pinned]);

  expect(await idleSweep(context)).toMatchObject({ leftovers: 0 });
  expect(await archiveKeys(context)).toHaveLength(3);
  await ageIntents(context);
  expect(await archive(context)).toMatchObject({ leftovers: 1 });
  expect(await archiveKeys(context)).toEqual([stranger, pinned].sort());
  expect(await intendedKeys(db)).toEqual([]);
});

test("gives up the upload of a streamed thread whose snapshot fails at its end", async () => {
  const context = testContext((await databaseWith("a")).db);
  const aborts: MockInstance[] = [];
  await aroundStore(context, "upload", ARCHIVE_KEY, (run) => {
    const upload = run() as { abort(): Promise<void> };
    aborts.push(vi.spyOn(upload, "abort"));
    return upload;
  });
  aroundStatement(/^commit$/, () => Promise.reject(new Error("lost")), /^select.*checkpoint_migrations/s);

  expect(await archive(context, EVERYTHING)).toMatchObject({ failed: 1 });
  expect(aborts[0]).toHaveBeenCalled();
});

test("removes what a killed write left in a folder, once it is a day old", async () => {
  const context = testContext((await databaseWith("a")).db);
  await init(context);
  for (const name of ["old", "new"]) writeFileSync(pathOf(context, `.unfinished/${name}`), "half a record");
  utimesSync(pathOf(context, ".unfinished/old"), 0, 0);

  await idleSweep(context);
  expect(readdirSync(pathOf(context, ".unfinished"))).toEqual(["new"]);
});

test.skipIf(!hasServer("seaweedfs"))("aborts its own unfinished multipart uploads, and no others", async () => {
  const { url, env, client, bucket: Bucket, prefix } = s3Target();
  const context = testContext((await databaseWith()).db, { store: url }, env);
  await init(context);
  const [ours, theirs] = [someKey(), someKey()];
  for (const key of [ours, theirs]) {
    await client.send(new CreateMultipartUploadCommand({ Bucket, Key: `${prefix}/${key}` }));
  }
  await intendUploads(context, [ours]);
  await ageIntents(context);

  expect(await idleSweep(context)).toMatchObject({ leftovers: 1 });
  const { Uploads = [] } = await client.send(new ListMultipartUploadsCommand({ Bucket, Prefix: prefix }));
  expect(Uploads.map(({ Key }) => Key)).toEqual([`${prefix}/${theirs}`]);
});
