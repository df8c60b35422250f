// In a bucket with versions, deleting an object only hides it behind a delete marker. coldthread leaves no such marker,
// so a hidden object was deleted by someone else, and a rebuild that went by the listing would never learn of it.
import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { COPIES_PREFIX } from "../core/journal-objects.js";
import { ERASURES_PREFIX, HOLDS_PREFIX, parseThreadKey } from "../store/layout.js";
import type { Store } from "../store/store.js";

/** Throws if an archive, a mark, a hold, an erasure or a copy of the journal is hidden. */
export async function refuseHiddenObjects(store: Store): Promise<void> {
  let first: string | undefined;
  let count = 0;
  for await (const key of store.listHidden?.("") ?? []) {
    if (!parseThreadKey(key) && ![HOLDS_PREFIX, ERASURES_PREFIX, COPIES_PREFIX].some((at) => key.startsWith(at)))
      continue;
    first ??= key;
    count++;
  }
  if (first === undefined) return;
  const remedy = "Nothing was changed. Remove those markers with the provider's tools, and run this again.";
  throw new RefusedError(`Delete markers hide objects of ${store.url}: ${count}, such as ${quoted(first)}`, {
    hint: `${remedy} A partial rebuild goes on without those objects.`,
    cliHint: `${remedy} To go on without those objects, add --partial.`,
  });
}
