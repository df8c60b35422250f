import { randomBytes } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { Agent } from "node:https";
import { join } from "node:path";
import { inspect } from "node:util";
import { ContainerClient, ContainerSASPermissions, StorageSharedKeyCredential } from "@azure/storage-blob";
import { beforeAll, describe, expect, it } from "vitest";
import { NotReadyError, toProblem } from "../../src/base/errors.js";
import { archive, erase, rebuild, restore, verify } from "../../src/index.js";
import type { S3Settings } from "../../src/settings/settings.js";
import { putBytes } from "../../src/store/store.js";
import { azureTarget, useAzurite } from "../support/azure.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { startAzurite } from "../support/launch/azurite.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { certificate, listen, startForwardProxy } from "../support/proxies.js";
import { type Fault, type Hook, startStoreProxy } from "../support/store-proxy.js";
import { folderTarget, temporaryFolder } from "../support/stores.js";
import { findTool } from "../support/tools.js";
import { digest, keys, MIB, noise, open, read } from "./helpers.js";

const hello = Buffer.from("hello");

async function behindProxy(settings: Partial<S3Settings> = {}) {
  const target = azureTarget();
  const proxy = await startStoreProxy(target.address.url);
  onCleanup(() => proxy.close());
  const env = { ...target.env, AZURE_STORAGE_SERVICE_ENDPOINT: `${proxy.url}/${target.address.account}` };
  /** Applies each fault to one request of that method. Returns those that have not fired. */
  const inject = (method: string, ...faults: Fault[]) => {
    proxy.hook = (request) => (request.method === method ? faults.shift() : undefined);
    return faults;
  };
  return { target, proxy, inject, store: await open({ url: target.url, env }, settings) };
}

const refusal = (status: number, code: string) => ({ answer: { status, code, headers: { "x-ms-error-code": code } } });

describe.skipIf(!findTool("azurite"))("Azure Blob Storage", () => {
  beforeAll(useAzurite);

  it("archives, erases, rebuilds a lost catalog and restores", async () => {
    const { db } = await databaseWith("kept", "erased");
    const before = await dumpRows(db, "public", "kept");
    const target = azureTarget();
    const context = testContext(db, { store: target.url }, target.env);
    const archives = async () => (await keys(await context.store(), "threads/")).filter((key) => key.endsWith(".zst"));
    const sweep = await runCli(["archive", "--older-than", "0s", "--json"], { ...envOf(context), ...target.env });
    expect([sweep.code, sweep.json().archived, (await archives()).length]).toEqual([0, 2, 2]);
    const request = { threadIds: ["erased"], reason: "asked", overrideRetention: true };
    expect(await collect(erase(context, request))).toMatchObject([{ outcome: "erased" }]);
    expect(await archives()).toHaveLength(1);

    await db.admin("drop schema coldthread cascade");
    const rebuilt = testContext(db, { store: target.url }, target.env);
    expect(await rebuild(rebuilt)).toMatchObject({ adopted: 1, problems: [] });
    expect(await verify(rebuilt)).toMatchObject({ checked: 1, damaged: 0 });
    expect(await restore(rebuilt, { all: true })).toMatchObject({ restored: 1 });
    expect(await dumpRows(db)).toEqual(before);
  });

  it("refuses a lock, or S3's encryption, before it deletes a row", async () => {
    const { db } = await databaseWith("a");
    const before = await dumpRows(db);
    const { url: store, env } = azureTarget();
    const locking = testContext(db, { store, retention: { objectLock: "compliance" } }, env);
    await expect(archive(locking, EVERYTHING)).rejects.toThrow(/no Object Lock/);
    const encrypting = testContext(db, { store, s3: { serverSideEncryption: "AES256" } }, env);
    await expect(archive(encrypting, EVERYTHING)).rejects.toThrow(/s3.serverSideEncryption cannot be honoured/);
    expect(await dumpRows(db)).toEqual(before);
  });

  it("loads its SDK only for a store that needs it", async () => {
    const loads = async ({ url, env }: { url: string; env?: object }) => {
      const settings = { COLDTHREAD_DATABASE_URL: (await createDatabase()).url, COLDTHREAD_STORE: url, ...env };
      const { code, stderr } = await runCli(["init"], { ...settings, NODE_DEBUG: "esm" });
      return [code, stderr.includes("@azure/storage-blob"), stderr.includes("@azure/identity")];
    };
    expect(await Promise.all([loads(folderTarget()), loads(azureTarget())])).toEqual([
      [0, false, false],
      [0, true, false],
    ]);
  });

  it("takes a connection string or a shared access signature, and goes through a proxy", async () => {
    const { url, env, address, client } = azureTarget();
    const proxy = await startForwardProxy();
    const login = `AccountName=${address.account};AccountKey=${address.key}`;
    const AZURE_STORAGE_CONNECTION_STRING = `DefaultEndpointsProtocol=http;${login};BlobEndpoint=${address.url};\n`;
    await putBytes(await open({ url, env: { AZURE_STORAGE_CONNECTION_STRING, HTTP_PROXY: proxy.url } }), "k", hello);
    expect(proxy.asked).toHaveLength(1);
    const grant = { permissions: ContainerSASPermissions.parse("r"), expiresOn: new Date(Date.now() + 600_000) };
    const { search, searchParams } = new URL(await client.generateSasUrl(grant));
    const reader = await open({ url, env: { ...env, AZURE_STORAGE_KEY: "", AZURE_STORAGE_SAS_TOKEN: search } });
    expect(await read(reader, "k")).toEqual(hello);
    const error = await putBytes(reader, "k2", hello).catch((thrown) => thrown);
    expect(toProblem(error)).toMatchObject({ exitCode: 2, message: expect.stringMatching(/access denied/) });
    expect(inspect(error, { depth: 9, showHidden: true })).not.toContain(
      encodeURIComponent(searchParams.get("sig") ?? ""),
    );
  });

  it.for<[string, object, RegExp]>([
    ["az://no-such-container", {}, /the container no-such-container does not exist/],
    ["", { AZURE_STORAGE_KEY: randomBytes(32).toString("base64") }, /access denied/],
    ["", { AZURE_STORAGE_ACCOUNT: "" }, /AZURE_STORAGE_ACCOUNT/],
    ["", { AZURE_STORAGE_CONNECTION_STRING: "hunter2" }, /^AZURE_STORAGE_CONNECTION_STRING is not a connection/],
    ["", { AZURE_STORAGE_KEY: "" }, /found no usable credentials|https/],
  ])("does not take a mistake for an empty store (%#)", async ([url, change, why]) => {
    const target = azureTarget();
    const opening = open({ url: url || target.url, env: { ...target.env, ...change } });
    for (const call of [
      async () => read(await opening, "k"),
      async () => keys(await opening),
      async () => (await opening).inspect({ key: "k" }),
    ]) {
      expect(toProblem(await call().catch((error) => error))).toMatchObject({
        exitCode: 2,
        message: expect.stringMatching(why),
      });
    }
  });

  it("retries what can recover, and checks each body on its way", async () => {
    const { store, inject } = await behindProxy({ attempts: 4, requestTimeout: 2000 });
    for (const bytes of [hello, noise(8 * MIB + 1)]) {
      const left = inject("PUT", { corrupt: "request" }, refusal(503, "ServerBusy"), { reset: "after" });
      const object = await putBytes(store, `k${bytes.length}`, bytes);
      const unfired = inject("GET", { cutAfter: 2 }, refusal(500, "OperationTimedOut"), { cutAfter: 1 });
      expect([digest(await read(store, object)), left, unfired]).toEqual([digest(bytes), [], []]);
    }
  });

  it("gives up on a silent store, and takes no web page for a listing", async () => {
    const { store, inject, target } = await behindProxy({ attempts: 1, requestTimeout: 500 });
    await putBytes(await open(target), "k", hello);
    for (const fault of [{ stall: true }, { stallAfter: 2 }]) {
      inject("GET", fault);
      await expect(read(store, "k")).rejects.toMatchObject({
        retryable: true,
        message: expect.stringMatching(/no progress/),
      });
    }
    inject("GET", {
      answer: { status: 200, body: "<html><body>Welcome</body></html>", headers: { "content-type": "text/xml" } },
    });
    await expect(keys(store)).rejects.toThrow(/does not answer as Blob Storage/);
  });

  it("lists page by page", async () => {
    const { store, proxy, target } = await behindProxy();
    const markers: unknown[] = [];
    proxy.hook = ({ query }) => {
      const marker = query.get("marker");
      markers.push(marker);
      return listing([entry(`${target.prefix}/${marker ?? "first"}`)], marker ? "" : "second");
    };
    expect([await keys(store), markers]).toEqual([
      ["first", "second"],
      [null, "second"],
    ]);
  });

  it("thaws an archived blob, and destroys snapshots", async () => {
    const target = azureTarget();
    const store = await open(target);
    const object = await putBytes(store, "t/k", hello);
    const blob = target.client.getBlobClient(`${target.prefix}/t/k`);
    await blob.createSnapshot();
    await blob.setAccessTier("Archive");
    expect(await store.inspect(object)).toMatchObject({ bytes: 5, cold: true });
    await expect(read(store, object)).rejects.toThrow(NotReadyError);
    await store.thaw(object);
    expect(await read(store, object)).toEqual(hello);
    expect(await store.destroy("t/")).toEqual({ removed: 1, remaining: [] });
    expect(await collect(target.client.listBlobsFlat({ prefix: target.prefix, includeSnapshots: true }))).toEqual([]);
  });

  it.for([false, true])("destroys every version, and tells of what soft delete keeps (%s)", async (soft) => {
    const { store, proxy, target } = await behindProxy();
    proxy.hook = versionedBlob(`${target.prefix}/t/k`, soft);
    const { removed, remaining } = await store.destroy("t/");
    expect(removed).toBe(2);
    const days = remaining.map(({ lockedUntil }) => Math.round((Number(lockedUntil) - Date.now()) / 86_400_000));
    expect(days).toEqual(soft ? [7, 7] : []);
  });

  it("does not call a blob removed that is locked, or is still there", async () => {
    const { store, inject } = await behindProxy();
    await putBytes(store, "k", hello);
    inject("DELETE", refusal(409, "BlobImmutableDueToPolicy"));
    await expect(store.destroy("k")).rejects.toMatchObject({ exitCode: 4 });
    inject("DELETE", { answer: { status: 202, body: "" } });
    await expect(store.remove("k")).rejects.toThrow(/is still in/);
  });

  it("signs in with a managed identity, and outlasts its outage", async () => {
    const files = await certificate();
    const azurite = await startAzurite(files);
    onCleanup(() => azurite.destroy());
    const { url, account, key } = azurite.address;
    const trusting = { agent: new Agent({ ca: readFileSync(files.cert) }) } as object;
    await new ContainerClient(`${url}/secure`, new StorageSharedKeyCredential(account, key), trusting).create();
    let status = 503;
    const identity = createServer((_, response) => {
      const now = Math.floor(Date.now() / 1000);
      const claims = {
        aud: "https://storage.azure.com",
        iss: "https://sts.windows.net/t/",
        iat: now,
        nbf: now - 9,
        exp: now + 3600,
      };
      const parts = [{ alg: "HS256", typ: "JWT" }, claims, "x"].map((part) =>
        Buffer.from(JSON.stringify(part)).toString("base64url"),
      );
      const body =
        status === 200 ? { access_token: parts.join("."), expires_on: `${claims.exp}` } : { message: "Busy" };
      response.writeHead(status, { "content-type": "application/json", "retry-after": "0" }).end(JSON.stringify(body));
    });
    const cwd = temporaryFolder();
    writeFileSync(join(cwd, "coldthread.yaml"), "s3: { attempts: 1 }");
    const env = {
      COLDTHREAD_DATABASE_URL: (await createDatabase()).url,
      COLDTHREAD_STORE: "az://secure",
      AZURE_STORAGE_ACCOUNT: account,
      AZURE_STORAGE_SERVICE_ENDPOINT: url,
      NODE_EXTRA_CA_CERTS: files.cert,
    };
    const none = await runCli(["init"], env, { cwd });
    expect([none.code, none.stderr]).toEqual([2, expect.stringMatching(/found no usable credentials/)]);
    // With App Service's two variables, the SDK asks that endpoint and never the metadata address.
    const managed = {
      ...env,
      AZURE_TOKEN_CREDENTIALS: "ManagedIdentityCredential",
      IDENTITY_ENDPOINT: `http://${await listen(identity)}/token`,
      IDENTITY_HEADER: "secret",
    };
    const down = await runCli(["init"], managed, { cwd });
    expect([down.code, down.stderr]).toEqual([1, expect.stringMatching(/no credentials could be had/)]);
    status = 200;
    expect(await runCli(["init"], managed, { cwd })).toMatchObject({ code: 0 });
  });
});

function entry(name: string, more = "", properties = "") {
  const known = `<Last-Modified>${new Date().toUTCString()}</Last-Modified><Content-Length>5</Content-Length>`;
  return `<Blob><Name>${name}</Name>${more}<Properties>${known}${properties}</Properties></Blob>`;
}

function listing(entries: string[], next = "") {
  const body = `<EnumerationResults ContainerName="c"><Blobs>${entries.join("")}</Blobs><NextMarker>${next}</NextMarker></EnumerationResults>`;
  return { answer: { status: 200, body, headers: { "content-type": "application/xml" } } };
}

/** One blob with two versions, as Azure documents them. Azurite has neither versions nor soft delete. */
function versionedBlob(name: string, soft: boolean): Hook {
  const versions = new Map([
    ["2025-01-01T00:00:00Z", "old"],
    ["2025-02-01T00:00:00Z", "current"],
  ]);
  return ({ method, query }) => {
    if (method === "GET") {
      const include = query.get("include")?.split(",") ?? [];
      const isShown = (state: string) =>
        state === "current" ||
        (include.includes("versions") && (state === "old" || (soft && include.includes("deleted"))));
      const entries = [...versions]
        .filter(([, state]) => isShown(state))
        .map(([id, state]) => {
          const flags = `<IsCurrentVersion>${state === "current"}</IsCurrentVersion><Deleted>${state === "deleted"}</Deleted>`;
          return entry(
            name,
            `<VersionId>${id}</VersionId>${flags}`,
            "<RemainingRetentionDays>6</RemainingRetentionDays>",
          );
        });
      return listing(entries);
    }
    const asked = query.get("versionid");
    if (asked && versions.get(asked) === "current") return refusal(403, "OperationNotAllowedOnRootBlob");
    versions.set(asked ?? "2025-02-01T00:00:00Z", asked ? "deleted" : "old");
    return { answer: { status: 202, body: "" } };
  };
}
