import fc from "fast-check";
import { beforeAll, describe, expect, it } from "vitest";
import { DamagedError, UsageError } from "../../src/base/errors.js";
import type { Upload } from "../../src/store/store.js";
import { getBytes, putBytes } from "../../src/store/store.js";
import { azureTarget, useAzurite } from "../support/azure.js";
import { folderTarget, hasServer, s3Target, useMoto } from "../support/stores.js";
import { findTool } from "../support/tools.js";
import { digest, keys, MIB, noise, open, read } from "./helpers.js";

const hello = Buffer.from("hello");

/** Waits for the first part to arrive: one that is still on its way can revive an aborted upload on SeaweedFS. */
async function begin(upload: Upload) {
  await upload.write(noise(8 * MIB + 1));
  await Promise.all((upload as { inFlight?: Promise<void>[] }).inFlight ?? []);
}

const STORES = [
  { kind: "folder", there: true, target: folderTarget },
  { kind: "seaweedfs", there: hasServer("seaweedfs"), target: () => s3Target("seaweedfs") },
  { kind: "minio", there: hasServer("minio"), target: () => s3Target("minio") },
  { kind: "moto", there: findTool("moto"), start: useMoto, target: () => s3Target("moto") },
  { kind: "azurite", there: findTool("azurite"), start: useAzurite, target: azureTarget },
];

for (const { kind, there, start, target } of STORES) {
  const fresh = () => open(target());

  describe.skipIf(!there)(`a store on ${kind}`, () => {
    if (start) beforeAll(start);

    it("returns any bytes, however they were split", async () => {
      const store = await fresh();
      let n = 0;
      const roundTrip = fc.asyncProperty(fc.array(fc.uint8Array({ maxLength: 2000 })), async (chunks) => {
        const upload = store.upload(`any/${n++}`);
        for (const chunk of chunks) await upload.write(chunk);
        expect(await read(store, await upload.finish())).toEqual(Buffer.concat(chunks));
      });
      await fc.assert(roundTrip, { seed: 1, numRuns: 12, examples: [[[]]] });
    });

    it("shows a large object only once it is finished", async () => {
      const store = await fresh();
      const bytes = noise(9 * MIB + 3);
      const upload = store.upload("large");
      for (let at = 0; at < bytes.length; at += 700_001) await upload.write(bytes.subarray(at, at + 700_001));
      expect(await keys(store)).toEqual([]);
      expect(await read(store, "large")).toBeNull();
      expect(digest(await read(store, await upload.finish()))).toBe(digest(bytes));
    });

    it("leaves nothing of an aborted upload, and keeps a finished one", async () => {
      const store = await fresh();
      const [aborted, finished] = [store.upload("aborted"), store.upload("finished")];
      await Promise.all([aborted.write(hello), finished.write(hello)]);
      await finished.finish();
      await Promise.all([aborted.abort(), aborted.abort(), finished.abort()]);
      await expect(aborted.finish()).rejects.toThrow("ended");
      expect(await keys(store)).toEqual(["finished"]);
    });

    it("keeps odd characters in keys", async () => {
      const store = await fresh();
      for (const key of ["a b+c", "100%25", "q?x=1&y#z", "naïve/日本語/🙂", "<a>'\"(*)!", ".hidden", "a..b"]) {
        await putBytes(store, key, Buffer.from(key));
        expect(String(await read(store, key))).toBe(key);
        expect(await keys(store, key)).toEqual([key]);
        await store.remove(key);
      }
      expect(await keys(store)).toEqual([]);
    });

    it("lists by prefix, in order, with size and time", async () => {
      const store = await fresh();
      await Promise.all(["b/2", "a/x/1", "ab", "b/10", "a/y", "c"].map((key) => putBytes(store, key, hello)));
      expect(await keys(store)).toEqual(["a/x/1", "a/y", "ab", "b/10", "b/2", "c"]);
      expect(await keys(store, "a")).toEqual(["a/x/1", "a/y", "ab"]);
      expect(await keys(store, "a/")).toEqual(["a/x/1", "a/y"]);
      expect(await keys(store, "b/1")).toEqual(["b/10"]);
      expect(await keys(store, "c/")).toEqual([]);
      expect(await keys(store, "none/")).toEqual([]);
      const { value } = await store.list("c")[Symbol.asyncIterator]().next();
      expect(value.bytes).toBe(5);
      expect(Math.abs(value.modifiedAt.getTime() - Date.now())).toBeLessThan(120_000);
    });

    it("tells an object's size without reading it", async () => {
      const store = await fresh();
      const facts = await store.inspect(await putBytes(store, "dir/k", hello));
      expect(facts).toEqual({ bytes: 5, cold: false, modifiedAt: expect.any(Date) });
      expect(await store.inspect({ key: "none" })).toBeNull();
    });

    it("removes exactly one key, and does not mind a missing one", async () => {
      const store = await fresh();
      await Promise.all(["k", "k2", "dir/k"].map((key) => putBytes(store, key, hello)));
      for (const key of ["k", "k", "never/there", "dir"]) await store.remove(key);
      expect(await read(store, "k")).toBeNull();
      expect(await keys(store)).toEqual(["dir/k", "k2"]);
    });

    it("removes a key's unfinished upload, and no other's", async () => {
      const store = await fresh();
      const [doomed, other] = [store.upload("k"), store.upload("k2")];
      await Promise.all([begin(doomed), begin(other)]);
      await store.remove("k");
      await expect(doomed.finish()).rejects.toMatchObject({ retryable: true });
      await other.finish();
      expect(await keys(store)).toEqual(["k2"]);
    });

    it("destroys everything under a prefix, unfinished uploads too, and nothing else", async () => {
      const store = await fresh();
      await Promise.all(["t/a/1-x", "t/a/1-y", "t/a/2", "t/ab/1"].map((key) => putBytes(store, key, hello)));
      const [doomed, other] = [store.upload("t/a/3"), store.upload("t/ab/3")];
      await Promise.all([begin(doomed), begin(other)]);
      expect(await store.destroy("t/a/1-")).toEqual({ removed: 2, remaining: [] });
      expect(await store.destroy("t/a/")).toEqual({ removed: 1, remaining: [] });
      expect(await store.destroy("t/a/")).toEqual({ removed: 0, remaining: [] });
      await expect(doomed.finish()).rejects.toMatchObject({ retryable: true });
      await other.finish();
      await expect(store.destroy("")).rejects.toThrow(UsageError);
      expect(await keys(store)).toEqual(["t/ab/1", "t/ab/3"]);
    });

    it("destroys only the chosen keys under a prefix, and their unfinished uploads", async () => {
      const store = await fresh();
      await Promise.all(["t/1", "t/1x", "t/2"].map((key) => putBytes(store, key, hello)));
      const [doomed, other] = [store.upload("t/3"), store.upload("t/4")];
      await Promise.all([begin(doomed), begin(other)]);
      const scope = { only: (key: string) => ["t/1", "t/3"].includes(key), uploads: ["t/3", "t/4"] };
      expect(await store.destroy("t/", scope)).toEqual({ removed: 1, remaining: [] });
      await expect(doomed.finish()).rejects.toMatchObject({ retryable: true });
      await other.finish();
      expect(await keys(store)).toEqual(["t/1x", "t/2", "t/4"]);
    });

    it("refuses locks and legal holds where there is no Object Lock", async () => {
      const store = await fresh();
      const object = await putBytes(store, "k", hello);
      const lock = { mode: "governance", until: new Date(Date.now() + 600_000) } as const;
      const calls = [
        () => putBytes(store, "locked", hello, { lock }),
        () => putBytes(store, "held", hello, { legalHold: true }),
        () => store.extendLock(object, lock),
        () => store.setLegalHold(object, true),
      ];
      for (const call of calls) await expect(call()).rejects.toThrow("no Object Lock");
      expect(await store.protectionOf(object)).toEqual({ legalHold: false });
      expect(await keys(store)).toEqual(["k"]);
    });

    it("does not take a prefix for an object", async () => {
      const store = await fresh();
      await putBytes(store, "dir/k", hello);
      expect(await read(store, "dir")).toBeNull();
    });

    it("serves 64 writers and readers at once", async () => {
      const store = await fresh();
      const names = Array.from({ length: 64 }, (_, n) => `many/${n % 4}/${n}`);
      const echo = async (key: string) => String(await read(store, await putBytes(store, key, Buffer.from(key))));
      expect(await Promise.all(names.map(echo))).toEqual(names);
    });

    it("stops reading an object that is larger than expected", async () => {
      const store = await fresh();
      const object = await putBytes(store, "k", hello);
      await expect(getBytes(store, object, 4)).rejects.toThrow(DamagedError);
      await store.thaw(object);
      expect(await getBytes(store, object, 5)).toEqual(hello);
    });

    it("refuses keys that could leave the store", async () => {
      const store = await fresh();
      for (const key of ["../x", "a/../../x", "/x", "a//b", "a\\b", "a\0b", ".unfinished/x", `${"x".repeat(256)}/a`]) {
        await expect(putBytes(store, key, hello)).rejects.toThrow(UsageError);
        await expect(read(store, key)).rejects.toThrow(UsageError);
        await expect(store.remove(key)).rejects.toThrow(UsageError);
        await expect(keys(store, key)).rejects.toThrow(UsageError);
      }
    });
  });
}
