import { inspect } from "node:util";
import { DeleteObjectCommand, ListBucketsCommand, PutObjectLegalHoldCommand } from "@aws-sdk/client-s3";
import { describe, expect, it } from "vitest";
import { RefusedError, UsageError } from "../../src/base/errors.js";
import { putBytes } from "../../src/store/store.js";
import { failing } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";
import { keys, MIB, noise, open, proxied, read, unusedBucketName, versionedKeys, versionedTarget } from "./helpers.js";

const [one, two] = [Buffer.from("one"), Buffer.from("two")];

for (const server of ["seaweedfs", "minio"] as const) {
  describe.skipIf(!hasServer(server))(`buckets on ${server}`, () => {
    it("names a missing bucket in every call, and does not create it", async () => {
      const { env, client } = s3Target(server);
      const bucket = unusedBucketName();
      const store = await open({ url: `s3://${bucket}/p`, env });
      const calls = [
        () => read(store, "k"),
        () => keys(store),
        () => store.remove("k"),
        () => putBytes(store, "k", one),
        () => putBytes(store, "k", noise(8 * MIB + 1)),
      ];
      for (const call of calls) {
        await expect(call()).rejects.toMatchObject({ exitCode: 2, message: expect.stringContaining("does not exist") });
      }
      const { Buckets } = await client.send(new ListBucketsCommand({}));
      expect(Buckets?.map(({ Name }) => Name)).not.toContain(bucket);
    });

    it.each(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])(
      "reports a wrong %s at once, and hides it",
      async (name) => {
        const { target, env, requests } = await proxied({}, s3Target(server));
        const store = await open({ url: target.url, env: { ...env, [name]: "hunter2hunter2" } });
        const error = await read(store, "k").catch((thrown) => thrown);
        expect(error).toBeInstanceOf(UsageError);
        expect(error.message).toContain("credentials were refused");
        expect(inspect(error, { depth: 9, showHidden: true })).not.toContain("hunter2");
        expect(requests).toHaveLength(1);
      },
    );

    it("reads the pinned version, and removes every version of one key", async () => {
      const target = await versionedTarget(server);
      const store = await open(target);
      const first = await putBytes(store, "k", one);
      const second = await putBytes(store, "k", noise(8 * MIB + 1));
      await putBytes(store, "k2", two);
      expect([first.versionId, second.versionId]).toEqual([expect.any(String), expect.any(String)]);
      await target.client.send(new DeleteObjectCommand({ Bucket: target.bucket, Key: `${target.prefix}/k` }));
      expect(await read(store, "k")).toBeNull();
      expect(await read(store, first)).toEqual(one);
      await store.remove("k");
      await store.remove("k");
      expect(await read(store, first)).toBeNull();
      expect(await versionedKeys(target)).toEqual(["k2"]);
    });

    it("does not claim to have removed versions that it cannot list", async () => {
      const { store, inject } = await proxied({}, await versionedTarget(server));
      await putBytes(store, "k", one);
      inject(failing("ListObjectVersions", { answer: { status: 403 } }));
      await expect(store.remove("k")).rejects.toThrow("access denied");
      inject(failing("ListObjectVersions", { answer: { status: 501 } }));
      await expect(store.remove("k")).rejects.toThrow("still keeps a version");
      await expect(store.remove("k")).rejects.toThrow("still keeps a version");
    });
  });
}

it.skipIf(!hasServer("minio"))("notices a delete marker that it cannot list", async () => {
  const { store, inject, target } = await proxied({}, await versionedTarget("minio"));
  await putBytes(store, "k", one);
  await target.client.send(new DeleteObjectCommand({ Bucket: target.bucket, Key: `${target.prefix}/k` }));
  inject(failing("ListObjectVersions", { answer: { status: 501 } }));
  await expect(store.remove("k")).rejects.toThrow("still keeps a version");
});

it.skipIf(!hasServer("minio"))("reports an object that the bucket has locked", async () => {
  const target = await versionedTarget("minio", true);
  const store = await open(target);
  const object = await putBytes(store, "k", one);
  const address = { Bucket: target.bucket, Key: `${target.prefix}/k` };
  await target.client.send(new PutObjectLegalHoldCommand({ ...address, LegalHold: { Status: "ON" } }));
  await expect(store.remove("k")).rejects.toThrow(RefusedError);
  expect(await read(store, object)).toEqual(one);
});
