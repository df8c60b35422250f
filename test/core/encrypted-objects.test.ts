import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { getDecrypted, putEncrypted } from "../../src/core/stored-records.js";
import { DamagedError, KeyError } from "../../src/index.js";
import { newKey } from "../support/age.js";
import { testContext } from "../support/coldthread.js";
import { aroundStore } from "../support/interference.js";
import { folderTarget } from "../support/stores.js";

const secret = Buffer.from("ada@example.com");
const on = (store: string, ageIdentityFile?: string) =>
  testContext({ url: "postgres://127.0.0.1/unused" }, { store, ageIdentityFile });

it("encrypts when there is a key, and reads both kinds", async () => {
  const { url, path } = folderTarget();
  const [plain, sealed] = [on(url), on(url, (await newKey()).file)];
  await putEncrypted(plain, "plain", secret);
  await putEncrypted(sealed, "sealed", secret);
  expect(readFileSync(join(path, "plain"))).toEqual(secret);
  expect(readFileSync(join(path, "sealed")).includes(secret)).toBe(false);
  for (const key of ["plain", "sealed"]) {
    expect(await getDecrypted(sealed, key, secret.length)).toEqual(secret);
    await expect(getDecrypted(sealed, key, secret.length - 1)).rejects.toThrow(DamagedError);
  }
  expect(await getDecrypted(sealed, "absent", 100)).toBeNull();
});

it("tells a missing or wrong key from damage", async () => {
  const { url, path } = folderTarget();
  const context = on(url, (await newKey()).file);
  await putEncrypted(context, "k", secret);
  await expect(getDecrypted(on(url), "k", 100)).rejects.toThrow(KeyError);
  await expect(getDecrypted(on(url, (await newKey()).file), "k", 100)).rejects.toThrow(KeyError);
  writeFileSync(join(path, "k"), readFileSync(join(path, "k")).subarray(0, -1));
  await expect(getDecrypted(context, "k", 100)).rejects.toThrow(DamagedError);
});

it("fails when the store gives back something else", async () => {
  const context = on(folderTarget().url);
  await putEncrypted(context, "other", Buffer.from("other"));
  const store = await context.store();
  await aroundStore(context, "download", /^k$/, () => store.download({ key: "other" }));
  await expect(putEncrypted(context, "k", secret)).rejects.toThrow("failed its read-back");
});
