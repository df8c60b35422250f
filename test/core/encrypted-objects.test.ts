import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { getSealed, putSealed } from "../../src/core/stored-records.js";
import { DamagedError, KeyError } from "../../src/index.js";
import { newKey } from "../support/age.js";
import { testContext } from "../support/coldthread.js";
import { folderTarget } from "../support/stores.js";

const secret = Buffer.from("ada@example.com");
const on = (store: string, ageIdentityFile?: string) =>
  testContext({ url: "postgres://127.0.0.1/unused" }, { store, ageIdentityFile });

it("encrypts when there is a key, and reads both kinds", async () => {
  const { url, path } = folderTarget();
  const [plain, sealed] = [on(url), on(url, (await newKey()).file)];
  await putSealed(plain, "plain", secret);
  await putSealed(sealed, "sealed", secret);
  expect(readFileSync(join(path, "plain"))).toEqual(secret);
  expect(readFileSync(join(path, "sealed")).includes(secret)).toBe(false);
  for (const key of ["plain", "sealed"]) {
    expect(await getSealed(sealed, key, secret.length)).toEqual(secret);
    await expect(getSealed(sealed, key, secret.length - 1)).rejects.toThrow(DamagedError);
  }
  expect(await getSealed(sealed, "absent", 100)).toBeNull();
});

it("tells a missing or wrong key from damage", async () => {
  const { url, path } = folderTarget();
  const context = on(url, (await newKey()).file);
  await putSealed(context, "k", secret);
  await expect(getSealed(on(url), "k", 100)).rejects.toThrow(KeyError);
  await expect(getSealed(on(url, (await newKey()).file), "k", 100)).rejects.toThrow(KeyError);
  writeFileSync(join(path, "k"), readFileSync(join(path, "k")).subarray(0, -1));
  await expect(getSealed(context, "k", 100)).rejects.toThrow(DamagedError);
});

it("fails when the store gives back something else", async () => {
  const context = on(folderTarget().url);
  await putSealed(context, "other", Buffer.from("other"));
  const store = await context.store();
  const download = store.download.bind(store);
  store.download = () => download({ key: "other" });
  await expect(putSealed(context, "k", secret)).rejects.toThrow("failed its read-back");
});
