import { readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { chunksOf } from "../../base/collections.js";
import { isPortableKey } from "../keys.js";
import type { ListedObject } from "../store.js";
import { nullIfMissing } from "./file-errors.js";

const STATS_AT_ONCE = 64;

/** The files whose keys start with `prefix`, in S3's order: by UTF-8 bytes. */
export async function* walk(root: string, prefix: string): AsyncGenerator<ListedObject> {
  const parent = prefix.slice(0, prefix.lastIndexOf("/") + 1);
  const found = await stat(join(root, parent)).catch(() => null);
  // Coming from the root is slower, but tells a prefix with nothing under it from a root that cannot be read.
  yield* walkFrom(root, prefix, found?.isDirectory() ? parent : "");
}

/** `parent` is empty or ends in `/`. */
async function* walkFrom(root: string, prefix: string, parent: string): AsyncGenerator<ListedObject> {
  const entries = (await readdir(join(root, parent), { withFileTypes: true }).catch(nullIfMissing)) ?? [];
  const keys: Buffer[] = [];
  for (const entry of entries) {
    const key = parent + entry.name;
    const isWanted = key.startsWith(prefix) || prefix.startsWith(`${key}/`);
    // A disk that is mounted as the store has a lost+found that only root may read.
    if (!isWanted || !isPortableKey(key) || key === "lost+found") continue;
    const target = entry.isSymbolicLink() ? await stat(join(root, key)).catch(nullIfMissing) : entry;
    if (target?.isDirectory()) keys.push(Buffer.from(`${key}/`));
    else if (target?.isFile() && key.startsWith(prefix)) keys.push(Buffer.from(key));
  }
  keys.sort(Buffer.compare);
  for (const chunk of chunksOf(keys, STATS_AT_ONCE)) {
    const page = chunk.map(String);
    const files = await Promise.all(page.map((key) => stat(join(root, key)).catch(nullIfMissing)));
    for (const [index, key] of page.entries()) {
      const file = files[index];
      if (key.endsWith("/")) yield* walkFrom(root, prefix, key);
      else if (file) yield { key, bytes: file.size, modifiedAt: file.mtime };
    }
  }
}
