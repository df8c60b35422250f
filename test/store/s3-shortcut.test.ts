import { describe, expect, test } from "vitest";
import { newArchiveKey } from "../../src/store/layout.js";
import { putBytes } from "../../src/store/store.js";
import { failing } from "../support/store-proxy.js";
import { hasServer } from "../support/stores.js";
import { noise, proxied, read, versionedTarget } from "./helpers.js";

const newKey = () => newArchiveKey("ab".repeat(32), 1);
const bySdk = ({ headers }) => "amz-sdk-invocation-id" in headers;

describe.each(["seaweedfs", "minio"] as const)("on %s", (server) => {
  test.skipIf(!hasServer(server))(
    "later archives are sent as the SDK sent the first, and refusals go back to it",
    async () => {
      const target = await versionedTarget(server);
      const odd = { ...target, url: `${target.url}/a b+ü` };
      const { store, sent, inject } = await proxied({ storageClass: "REDUCED_REDUNDANCY" }, odd);
      for (const length of [10, 20, 30]) {
        const object = await putBytes(store, newKey(), noise(length));
        expect(object.versionId).toEqual(expect.any(String));
        await putBytes(store, object.key, noise(1));
        expect(await read(store, object)).toEqual(noise(length));
      }
      expect(sent("PutObject").map(bySdk)).toEqual([true, false, false, false, false, false]);
      expect(sent("GetObject").map(bySdk)).toEqual([true, false, false]);
      for (const { headers } of sent("PutObject")) {
        expect(headers).toMatchObject({
          "x-amz-storage-class": "REDUCED_REDUNDANCY",
          "content-md5": expect.any(String),
        });
      }

      expect(await read(store, newKey())).toBeNull();
      inject(failing("PutObject", { answer: { status: 403 } }));
      await expect(putBytes(store, newKey(), noise(1))).rejects.toThrow(/access denied/);
    },
  );

  test.skipIf(!hasServer(server))("a later archive still gets its lock and its legal hold", async () => {
    const { store } = await proxied({}, await versionedTarget(server, true));
    const lock = { mode: "governance", until: new Date(Math.ceil(Date.now() / 1000 + 600) * 1000) } as const;
    await putBytes(store, newKey(), noise(1));
    expect(await store.protectionOf(await putBytes(store, newKey(), noise(1), { lock }))).toMatchObject({ lock });
    const held = await putBytes(store, newKey(), noise(1), { legalHold: true });
    expect(await store.protectionOf(held)).toMatchObject({ legalHold: true });
  });
});
