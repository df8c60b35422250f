import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it, vi } from "vitest";
import { UnavailableError } from "../../src/base/errors.js";
import type { S3Settings } from "../../src/settings/settings.js";
import { putBytes } from "../../src/store/store.js";
import { onCleanup } from "../support/cleanup.js";
import { type Fault, failing } from "../support/store-proxy.js";
import { hasServer } from "../support/stores.js";
import { digest, keys, MIB, noise, open, proxied, read } from "./helpers.js";

async function stored(bytes: Buffer, settings: Partial<S3Settings> = {}) {
  const setup = await proxied(settings);
  await putBytes(setup.direct, "k", bytes);
  return setup;
}

describe.skipIf(!hasServer("seaweedfs"))("downloads from S3", () => {
  const bytes = noise(300_000);

  it.each<Fault>([{ cutAfter: 200_000 }, { stallAfter: 200_000 }])("resumes after %j", async (fault) => {
    const { store, inject, sent } = await stored(bytes, { requestTimeout: 500 });
    inject(failing("GetObject", fault, 1));
    expect(digest(await read(store, "k"))).toBe(digest(bytes));
    expect(sent("GetObject").at(-1)?.headers.range).toMatch(/^bytes=[1-9]\d*-$/);
  });

  it.each<Fault>([{ cutAfter: 0 }, { cutAfter: 100 }, { stallAfter: 100 }])(
    "gives up on a lasting %j",
    async (fault) => {
      const { store, inject, sent } = await stored(bytes, { requestTimeout: 300, attempts: 2 });
      inject(failing("GetObject", fault));
      await expect(read(store, "k")).rejects.toThrow(UnavailableError);
      expect(sent("GetObject").length).toBeLessThanOrEqual(3);
    },
  );

  it("goes on for as long as each attempt gets well further", async () => {
    const large = noise(5 * MIB);
    const { store, inject } = await stored(large, { attempts: 2 });
    inject(failing("GetObject", { cutAfter: 1.5 * MIB }));
    expect(digest(await read(store, "k"))).toBe(digest(large));
  });

  it("never joins the halves of two objects", async () => {
    const { store, direct, inject, sent } = await stored(bytes);
    inject(async () => {
      if (sent("GetObject").length === 1) return { cutAfter: 200_000 };
      await putBytes(direct, "k", Buffer.alloc(bytes.length));
      return undefined;
    });
    await expect(read(store, "k")).rejects.toThrow("changed while");
  });

  it("does not take a slow reader for a stalled store", async () => {
    const { store, sent } = await stored(bytes, { requestTimeout: 600 });
    const chunks: Uint8Array[] = [];
    for await (const chunk of (await store.download({ key: "k" }))?.body ?? []) {
      if (chunks.push(chunk) === 1) await sleep(800);
    }
    expect(digest(Buffer.concat(chunks))).toBe(digest(bytes));
    expect(sent("GetObject").filter(({ headers }) => headers.range)).toEqual([]);
  });

  it("frees the connection of a body that is returned unread", async () => {
    const { store, proxy } = await stored(bytes);
    await (await store.download({ key: "k" }))?.body[Symbol.asyncIterator]().return?.();
    await vi.waitFor(() => expect(proxy.connections).toEqual({ opened: 1, open: 0 }), 5_000);
  });

  it("passes on damaged bytes: checking them is the reader's job", async () => {
    const { store, inject } = await stored(Buffer.from("abc"));
    inject(failing("GetObject", { corrupt: "response" }));
    expect(String(await read(store, "k"))).toBe("acc");
  });

  it.each<Fault>([{ cutAfter: 50 }, { stallAfter: 50 }])("repeats a listing after %j", async (fault) => {
    const { store, inject } = await stored(bytes, { requestTimeout: 500 });
    inject(failing("ListObjectsV2", fault, 1));
    expect(await keys(store)).toEqual(["k"]);
  });
});

describe("a server that frames its answers badly", () => {
  async function answering(...answers: string[]) {
    const server = createServer((socket) => socket.once("data", () => socket.end(`HTTP/1.1 ${answers.shift()}`)));
    await once(server.listen(0, "127.0.0.1"), "listening");
    onCleanup(() => server.close());
    const AWS_ENDPOINT_URL = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    const env = { AWS_ENDPOINT_URL, AWS_REGION: "us-east-1", AWS_ACCESS_KEY_ID: "a", AWS_SECRET_ACCESS_KEY: "b" };
    return open({ url: "s3://bucket", env }, { attempts: answers.length });
  }
  const cut = "200 OK\r\ncontent-length: 6\r\n\r\nabc";

  it("may ignore Range", async () => {
    expect(String(await read(await answering(cut, `${cut}def`), "k"))).toBe("abcdef");
  });

  it.each([
    ["has no length", ["200 OK\r\n\r\nabc"]],
    ["ends too early", [cut, "206 OK\r\ncontent-range: bytes 3-3/6\r\ncontent-length: 1\r\n\r\nd"]],
    ["starts too late", [cut, "206 OK\r\ncontent-range: bytes 6-8/9\r\ncontent-length: 3\r\n\r\nghi"]],
  ])("is not believed when a body %s", async (_, answers) => {
    await expect(read(await answering(...answers), "k")).rejects.toThrow(UnavailableError);
  });
});
