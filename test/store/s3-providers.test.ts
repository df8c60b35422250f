import { describe, expect, it } from "vitest";
import { NotReadyError, toProblem, UsageError } from "../../src/base/errors.js";
import { putBytes } from "../../src/store/store.js";
import { coldStorage, failing } from "../support/store-proxy.js";
import { hasServer } from "../support/stores.js";
import { keys, MIB, noise, proxied, read } from "./helpers.js";

const hello = Buffer.from("hello");
const xml = (body: string) => ({ answer: { status: 200, body } });

describe.skipIf(!hasServer("seaweedfs"))("what other providers do, played by the proxy", () => {
  it("thaws a cold object", async () => {
    const { store, inject, sent } = await proxied();
    const object = await putBytes(store, "k", hello);
    const cold = coldStorage();
    inject(cold.hook);
    await expect(read(store, object)).rejects.toThrow(NotReadyError);
    await store.thaw(object);
    await store.thaw(object);
    expect(sent("RestoreObject").map(({ body }) => /<Days>(.*)<\/Days>/.exec(String(body))?.[1])).toEqual(["3", "3"]);
    await expect(read(store, object)).rejects.toThrow(NotReadyError);
    cold.finishThaws();
    expect(await read(store, object)).toEqual(hello);
  });

  it("gives Intelligent-Tiering no number of days", async () => {
    const { store, inject, sent } = await proxied();
    const body = "<Error><Code>InvalidObjectState</Code><AccessTier>ARCHIVE_ACCESS</AccessTier></Error>";
    inject(({ method }) => (method === "GET" ? { answer: { status: 403, body } } : xml("")));
    await store.thaw({ key: "k" });
    expect(sent("RestoreObject").map((request) => request.body.includes("Days"))).toEqual([false]);
  });

  it.each(["GLACIER", "deep_archive"])("reads, but does not write, with the class %s", async (storageClass) => {
    const { store, direct } = await proxied({ storageClass });
    await expect(putBytes(store, "k", hello)).rejects.toThrow("cannot be read back");
    expect(await read(store, await putBytes(direct, "k", hello))).toEqual(hello);
  });

  it("asks for the class and the encryption, whatever the size", async () => {
    const { store, inject, requests } = await proxied({ storageClass: "STANDARD_IA", kmsKeyId: "alias/threads" });
    inject(({ method }) => (method === "GET" ? undefined : { answer: { status: 403 } }));
    for (const size of [1, 8 * MIB + 1]) {
      await expect(putBytes(store, "k", noise(size))).rejects.toThrow(UsageError);
      expect(requests.at(-1)?.headers).toMatchObject({
        "x-amz-storage-class": "STANDARD_IA",
        "x-amz-server-side-encryption": "aws:kms",
        "x-amz-server-side-encryption-aws-kms-key-id": "alias/threads",
      });
    }
  });

  it.each([{ answer: { status: 501 } }, xml("<ListBucketResult/>")])(
    "removes with no listing of versions",
    async (fault) => {
      const { store, inject } = await proxied();
      await putBytes(store, "k", hello);
      inject(({ operation }) => (/ListObjectVersions|ListMultipartUploads/.test(operation) ? fault : undefined));
      await store.remove("k");
      expect(await keys(store)).toEqual([]);
    },
  );

  it("follows the pages of a key's versions", async () => {
    const { store, inject, sent, target } = await proxied();
    const key = `${target.prefix}/k`;
    inject(({ operation, query }) => {
      if (operation === "DeleteObject") return { answer: { status: 204, body: "" } };
      if (operation !== "ListObjectVersions") return undefined;
      const id = Number(query.get("version-id-marker")) + 1;
      return xml(`<ListVersionsResult><IsTruncated>${id < 3}</IsTruncated><NextKeyMarker>${key}</NextKeyMarker>
        <NextVersionIdMarker>${id}</NextVersionIdMarker>
        <Version><Key>${key}2</Key><VersionId>other</VersionId></Version>
        <Version><Key>${key}</Key><VersionId>${id}</VersionId></Version></ListVersionsResult>`);
    });
    await store.remove("k");
    expect(sent("DeleteObject").map(({ query }) => query.get("versionId"))).toEqual(["1", "2", "3"]);
  });

  it("reads without a version id where the provider has none", async () => {
    const { store, inject } = await proxied();
    await putBytes(store, "k", hello);
    inject(({ query }) => (query.has("versionId") ? { answer: { status: 501 } } : undefined));
    expect(await read(store, { key: "k", versionId: "7e5" })).toEqual(hello);
  });

  it("lists past the first page of a thousand", async () => {
    const { store, direct, sent } = await proxied();
    const names = Array.from({ length: 1010 }, (_, n) => `${n % 10}/${n}`).sort();
    for (let at = 0; at < names.length; at += 32) {
      await Promise.all(names.slice(at, at + 32).map((key) => putBytes(direct, key, Buffer.alloc(0))));
    }
    expect(await keys(store)).toEqual(names);
    expect(sent("ListObjectsV2").length).toBeGreaterThan(1);
  });

  it.each([
    ["a denial", { status: 403 }, /s3:ListBucket/],
    ["another server's 404", { status: 404, body: "Not here" }, /AWS_ENDPOINT_URL/],
    ["another region", { status: 301, headers: { "x-amz-bucket-region": "eu-west-1" } }, /AWS_REGION=eu-west-1/],
  ])("does not take %s for a missing object", async (_, answer, why) => {
    const { store, inject } = await proxied();
    inject(failing("GetObject", { answer }));
    const problem = toProblem(await read(store, "k").catch((error) => error));
    expect(problem).toMatchObject({ exitCode: 2, message: expect.stringMatching(why) });
  });

  it("checks the bucket before it calls an object missing", async () => {
    const { store, inject } = await proxied();
    await putBytes(store, "k", hello);
    inject(({ key }) => ({ answer: { status: 404, code: key ? "NoSuchKey" : "NoSuchBucket" } }));
    await expect(read(store, "k")).rejects.toThrow("does not exist");
  });

  it("signs again with the server's time when the clocks differ", async () => {
    const { store, inject } = await proxied();
    const headers = { date: new Date(Date.now() + 6 * 60_000).toUTCString() };
    inject(failing("PutObject", { answer: { status: 403, code: "RequestTimeTooSkewed", headers } }, 1));
    expect(await read(store, await putBytes(store, "k", hello))).toEqual(hello);
  });

  it("writes without the right to list", async () => {
    const { store, inject } = await proxied();
    inject(failing("ListObjectsV2", { answer: { status: 403 } }));
    expect(await read(store, await putBytes(store, "k", hello))).toEqual(hello);
  });

  it("takes neither a web page nor a broken listing for a whole one", async () => {
    const { store, inject } = await proxied();
    inject(() => xml("<html><body>Welcome</body></html>"));
    await expect(keys(store)).rejects.toThrow("does not answer as S3");
    inject(() => xml("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"));
    await expect(keys(store)).rejects.toThrow("broke off");
  });
});
