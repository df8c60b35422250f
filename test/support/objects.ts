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
