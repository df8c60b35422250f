import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { Context } from "../../src/index.js";
import { collect } from "./coldthread.js";

export async function archiveKeys(context: Context) {
  const objects = await collect((await context.store()).list("threads/"));
  return objects.map(({ key }) => key).filter((key) => key.includes(".tar.zst"));
}

/** Where a folder store keeps an object. */
export function pathOf(context: Context, key: string) {
  return join(fileURLToPath(context.settings.store ?? ""), key);
}

/** The key of the mark that says that an archive's thread was forgotten. */
export const markKeyOf = (archiveKey: string) => archiveKey.replace(/-[^/]*$/, ".forgotten");

/** The salt in a folder store's marker. */
export const saltOf = (context: Context) => JSON.parse(readFileSync(pathOf(context, "coldthread.json"), "utf8")).salt;

export async function putObject(context: Context, key: string, bytes: Uint8Array) {
  const upload = (await context.store()).upload(key, bytes.length);
  await upload.write(bytes);
  await upload.finish();
}

/** Ways to ruin the archive at `path`. `other` is a sound archive of another thread. */
export const RUINS = {
  "a flipped byte": (path: string) => {
    const bytes = readFileSync(path);
    bytes[bytes.length >> 1] ^= 1;
    writeFileSync(path, bytes);
  },
  "a truncated object": (path: string) => writeFileSync(path, readFileSync(path).subarray(0, -9)),
  "a missing object": (path: string) => rmSync(path),
  "another thread's object": (path: string, other: string) => writeFileSync(path, readFileSync(other)),
};
