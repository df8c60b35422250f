import { DeleteObjectCommand } from "@aws-sdk/client-s3";
import { describe, expect, it } from "vitest";
import { putBytes } from "../../src/store/small-objects.js";
import { failing } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";
import { keys, MIB, noise, open, proxied, read, versionedKeys, versionedTarget } from "./helpers.js";

const one = Buffer.from("one");
const inMinutes = (minutes: number) => new Date(Math.ceil(Date.now() / 1000 + 60 * minutes) * 1000);

for (const server of ["seaweedfs", "minio"] as const) {
  describe.skipIf(!hasServer(server))(`Object Lock on ${server}`, () => {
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

  it("works on a provider that lists no versions", async () => {
    const { store, inject } = await proxied({}, s3Target("minio"));
    await putBytes(store, "t/k", one);
    inject(failing("ListObjectVersions", { answer: { status: 501 } }));
    expect(await store.destroy("t/")).toEqual({ removed: 1, remaining: [] });
    expect(await keys(store)).toEqual([]);
  });
});
