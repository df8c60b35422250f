import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { describe, expect, it, vi } from "vitest";
import { UnavailableError } from "../../src/base/errors.js";
import { putBytes } from "../../src/store/store.js";
import { partSizeFor } from "../../src/store/transfer.js";
import { type Fault, failing } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";
import { digest, keys, MIB, noise, proxied, read, unfinishedUploads, versionedTarget } from "./helpers.js";

const hello = Buffer.from("hello");
const twoParts = noise(8 * MIB + 1);

it("chooses parts of which 10,000 suffice", () => {
  const fits = fc.property(fc.integer({ min: 0, max: 5e12 }), (bytes) => {
    expect(partSizeFor(bytes) * 10_000).toBeGreaterThanOrEqual(bytes);
    expect(partSizeFor(bytes)).toBeGreaterThanOrEqual(5 * MIB);
  });
  fc.assert(fits, { seed: 1 });
  expect(partSizeFor(1024 * MIB)).toBe(8 * MIB);
});

describe.skipIf(!hasServer("seaweedfs"))("uploads to S3", () => {
  it("sends a small object in one plain PUT, over a kept connection", async () => {
    const { store, requests, proxy } = await proxied();
    await putBytes(store, "a", hello);
    await putBytes(store, "b", hello);
    expect(requests.map(({ operation }) => operation)).toEqual(["ListObjectsV2", "PutObject", "PutObject"]);
    expect(requests[1]?.headers["content-md5"]).toBe("XUFAKrxLKna5cZ2REBfFkg==");
    expect(Object.keys(requests[1]?.headers ?? {}).join()).not.toMatch(/checksum|trailer|if-none-match/);
    expect(proxy.connections.opened).toBe(1);
  });

  it("sends equal parts, and makes the writer wait while two are in flight", async () => {
    const { store, inject, sent } = await proxied();
    const bytes = noise(24 * MIB + 5);
    let release = () => {};
    const gate = new Promise<undefined>((resolve) => {
      release = () => resolve(undefined);
    });
    inject(({ operation }) => (operation === "UploadPart" ? gate : undefined));
    const upload = store.upload("k");
    const written = upload.write(bytes).then(() => "written");
    await vi.waitFor(() => expect(sent("UploadPart")).toHaveLength(2), 20_000);
    expect(await Promise.race([written, sleep(100, "waiting")])).toBe("waiting");
    release();
    expect(digest(await read(store, await upload.finish()))).toBe(digest(bytes));
    expect(
      sent("UploadPart")
        .map(({ body }) => body.length)
        .sort(),
    ).toEqual([5, 8 * MIB, 8 * MIB, 8 * MIB]);
  });

  it.each<Fault>([
    { answer: { status: 500 } },
    { answer: { status: 503, body: "<html>Busy" } },
    { answer: { status: 409 } },
    { answer: { status: 429 } },
    { reset: "before" },
    { reset: "after" },
    { corrupt: "request" },
  ])("recovers from %j", async (fault) => {
    const { store, inject, sent } = await proxied();
    inject(failing("PutObject", fault, 1));
    expect(await read(store, await putBytes(store, "k", hello))).toEqual(hello);
    expect(sent("PutObject")).toHaveLength(2);
  });

  it.each<Fault>([{ answer: { status: 500 } }, { stall: true }])("gives up on a lasting %j", async (fault) => {
    const { store, inject, requests } = await proxied({ requestTimeout: 300, attempts: 2 });
    inject(() => fault);
    await expect(putBytes(store, "k", hello)).rejects.toThrow(UnavailableError);
    await vi.waitFor(() => expect(requests).toHaveLength(2));
  });

  it("has 64 requests open at once, and retries them all", async () => {
    const { store, inject, sent } = await proxied({ attempts: 4 });
    const failed = new Set<string>();
    inject(async ({ operation, key }) => {
      if (operation !== "PutObject" || failed.has(key)) return undefined;
      failed.add(key);
      await vi.waitUntil(() => failed.size === 64, 20_000);
      return { answer: { status: 500 } };
    });
    await Promise.all(Array.from({ length: 64 }, (_, n) => putBytes(store, `${n}`, hello)));
    expect(
      new Set(
        sent("PutObject")
          .slice(0, 64)
          .map(({ key }) => key),
      ).size,
    ).toBe(64);
    expect(await keys(store)).toHaveLength(64);
  });

  it("finds nothing after a PUT that was acknowledged and dropped", async () => {
    const { store, inject } = await proxied();
    inject(failing("PutObject", { drop: true }));
    expect(await read(store, await putBytes(store, "k", hello))).toBeNull();
  });

  it("finishes nothing, and leaves nothing, when a part keeps failing", async () => {
    const { store, inject, target, sent } = await proxied({ attempts: 1 });
    inject(({ query }) => (query.get("partNumber") === "1" ? { answer: { status: 500 } } : undefined));
    await expect(putBytes(store, "k", twoParts)).rejects.toThrow(UnavailableError);
    expect(sent("CompleteMultipartUpload")).toEqual([]);
    expect(await unfinishedUploads(target)).toEqual([]);
  });

  it("throws the first failure, and logs the second, when the parts cannot be removed either", async () => {
    const { store, inject, warnings } = await proxied({ attempts: 1 });
    const statuses = { CompleteMultipartUpload: 500, AbortMultipartUpload: 403 };
    inject(({ operation }) => statuses[operation] && { answer: { status: statuses[operation] } });
    await expect(putBytes(store, "k", twoParts)).rejects.toThrow("answered 500");
    const message = "Could not remove an unfinished upload";
    expect(warnings).toEqual([{ key: "k", error: expect.stringContaining("access denied"), message }]);
    inject(undefined);
    await store.remove("k");
  });

  it("does not believe a 200 that holds an error", async () => {
    const { store, inject } = await proxied();
    inject(failing("CompleteMultipartUpload", { answer: { status: 200, code: "InternalError" } }, 1));
    expect(digest(await read(store, await putBytes(store, "k", twoParts)))).toBe(digest(twoParts));
  });

  it("does not take another object for its lost upload", async () => {
    const { store, inject } = await proxied();
    await putBytes(store, "k", hello);
    inject(failing("CompleteMultipartUpload", { answer: { status: 404, code: "NoSuchUpload" } }));
    await expect(putBytes(store, "k", twoParts)).rejects.toThrow("lost the unfinished upload");
  });
});

for (const server of ["seaweedfs", "minio"] as const) {
  it.skipIf(!hasServer(server))(`finishes on ${server} when the answer to completing was lost`, async () => {
    const { store, inject, sent } = await proxied({}, s3Target(server));
    inject(failing("CompleteMultipartUpload", { reset: "after" }, 1));
    expect(digest(await read(store, await putBytes(store, "k", twoParts)))).toBe(digest(twoParts));
    expect(sent("CompleteMultipartUpload")).toHaveLength(2);
  });

  it.skipIf(!hasServer(server))(`reads back on ${server} the version it wrote, under an odd prefix`, async () => {
    const target = await versionedTarget(server);
    const { store, inject } = await proxied({}, { ...target, url: `${target.url}/a b+ü` });
    const object = await putBytes(store, "k", hello);
    expect(object.versionId).toEqual(expect.any(String));
    await putBytes(store, "k", noise(1));
    expect(await read(store, object)).toEqual(hello);
    inject(failing("PutObject", { answer: { status: 403 } }));
    await expect(putBytes(store, "other", hello)).rejects.toThrow(/access denied/);
  });
}
