import { DeleteObjectCommand } from "@aws-sdk/client-s3";
import { beforeAll, describe, expect, it } from "vitest";
import { putBytes } from "../../src/store/store.js";
import { failing } from "../support/store-proxy.js";
import { hasServer, s3Target, useMoto } from "../support/stores.js";
import { findTool } from "../support/tools.js";
import { keys, MIB, noise, open, proxied, read, versionedKeys, versionedTarget } from "./helpers.js";

const one = Buffer.from("one");
const inMinutes = (minutes: number) => new Date(Math.ceil(Date.now() / 1000 + 60 * minutes) * 1000);

for (const server of ["seaweedfs", "minio", "moto"] as const) {
  describe.skipIf(server === "moto" ? !findTool(server) : !hasServer(server))(`Object Lock on ${server}`, () => {
    if (server === "moto") beforeAll(useMoto);

    it.each(["governance", "compliance"] as const)("destroys all but what %s or a hold keeps", async (mode) => {
      const target = await versionedTarget(server, true);
      const store = await open(target);
      const lock = { mode, until: inMinutes(10) };
      await putBytes(store, "t/a/locked", one);
      const locked = await putBytes(store, "t/a/locked", mode === "governance" ? one : noise(8 * MIB + 1), { lock });
      const held = await putBytes(store, "t/a/held", one, { legalHold: true });
      await putBytes(store, "t/a/past", one, { lock: { mode, until: inMinutes(-1) } });
      await putBytes(store, "t/b", one);
      for (const key of ["t/a/locked", "t/a/past"]) {
        await target.client.send(new DeleteObjectCommand({ Bucket: target.bucket, Key: `${target.prefix}/${key}` }));
      }
      expect(await store.destroy("t/a/")).toEqual({
        removed: 2,
        remaining: [
          { ...held, lockedUntil: null, legalHold: true },
          { ...locked, lockedUntil: lock.until, legalHold: false },
        ],
      });
      expect(await keys(store)).toEqual(["t/a/held", "t/a/locked", "t/b"]);
      expect(await read(store, "t/a/locked")).not.toBeNull();
      await store.setLegalHold(held, false);
      expect(await store.destroy("t/a/")).toMatchObject({ removed: 1, remaining: [locked] });
      expect(await versionedKeys(target)).toEqual(["t/a/locked", "t/b"]);
    });

    it("extends a lock, and never shortens it or changes its mode", async () => {
      const store = await open(await versionedTarget(server, true));
      const object = await putBytes(store, "k", one);
      await store.extendLock(object, { mode: "governance", until: inMinutes(-1) });
      expect(await store.protectionOf(object)).toEqual({ legalHold: false });
      const until = inMinutes(20);
      await store.extendLock(object, { mode: "governance", until: inMinutes(10) });
      await store.extendLock(object, { mode: "compliance", until });
      await store.extendLock(object, { mode: "governance", until: inMinutes(5) });
      await store.setLegalHold(object, true);
      expect(await store.protectionOf(object)).toEqual({ lock: { mode: "governance", until }, legalHold: true });
    });
  });
}

describe.skipIf(!hasServer("minio"))("destroy", () => {
  it("does not take a denial for a lock, or an empty answer for a removal", async () => {
    const { store, inject } = await proxied({}, await versionedTarget("minio", true));
    const object = await putBytes(store, "t/k", one);
    inject(failing("DeleteObject", { answer: { status: 403 } }));
    await expect(store.destroy("t/")).rejects.toThrow("access denied");
    inject(failing("DeleteObject", { answer: { status: 204 } }));
    const remaining = [{ ...object, lockedUntil: null, legalHold: false }];
    expect(await store.destroy("t/")).toEqual({ removed: 0, remaining });
  });

  it.each([{ status: 501 }, { status: 200, body: "<ListVersionsResult/>" }])(
    "works where versions are listed as %j",
    async (answer) => {
      const { store, inject } = await proxied({}, s3Target("minio"));
      await putBytes(store, "t/k", one);
      inject(failing("ListObjectVersions", { answer }));
      expect(await store.destroy("t/")).toEqual({ removed: 1, remaining: [] });
      expect(await keys(store)).toEqual([]);
    },
  );

  it("reaches old versions where they are listed only on request, as at Google", async () => {
    const { store, inject, target } = await proxied({}, await versionedTarget("minio"));
    for (const key of ["t/k", "t/k", "u/k", "u/k"]) await putBytes(store, key, one);
    const body = "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>";
    inject(({ operation, headers }) => {
      const asked = headers["x-amz-interop-list-objects-format"] === "enabled";
      const signed = headers.authorization?.includes("x-amz-interop-list-objects-format");
      return operation === "ListObjectVersions" && !(asked && signed) ? { answer: { status: 200, body } } : undefined;
    });
    expect(await store.destroy("t/")).toEqual({ removed: 2, remaining: [] });
    await store.remove("u/k");
    expect(await versionedKeys(target)).toEqual([]);
  });
});
