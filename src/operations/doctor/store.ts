import { randomBytes } from "node:crypto";
import { readBinding, usesStore } from "../../catalog/binding.js";
import { hasClaims } from "../../catalog/claims.js";
import { CATALOG_VERSION, catalogVersion } from "../../catalog/migrate.js";
import { RefusedError } from "../../errors.js";
import { readMarker } from "../../store/marker.js";
import { getBytes, putBytes } from "../../store/small-objects.js";
import type { Store } from "../../store/store.js";
import type { Context } from "../context.js";
import { examineOwnership, refuseStrayArchives, requireOwnMarker, unmarkedStore } from "../storage/ownership.js";
import { type Finding, failure, failureFrom, ok, warning } from "./check.js";

const PROBE_BYTES = 1024;

/** Writes, reads, lists and deletes one object. */
export async function probeStore(store: Store): Promise<Finding[]> {
  const key = `doctor-probe-${randomBytes(8).toString("hex")}`;
  const bytes = randomBytes(PROBE_BYTES);
  const object = await putBytes(store, key, bytes);
  const readBack = async (): Promise<Finding | undefined> => {
    const hint = "Check the endpoint, and any proxy or cache in front of the store.";
    if (!(await getBytes(store, object, PROBE_BYTES))?.equals(bytes)) {
      return failure(`${store.url} did not give back the bytes that were written to it`, hint);
    }
    for await (const listed of store.list(key)) if (listed.key === key) return undefined;
    return failure(`${store.url} does not list an object that was written to it`, hint);
  };
  const findings = [await readBack().catch(failureFrom), await remove(store, key)].filter((found) => !!found);
  return findings.length > 0 ? findings : [ok(`Wrote, read, listed and deleted an object in ${store.url}`)];
}

async function remove(store: Store, key: string): Promise<Finding | undefined> {
  try {
    await store.remove(key);
    if (!(await getBytes(store, { key }, PROBE_BYTES))) return undefined;
    return failure(`${key} is still in ${store.url} after it was deleted`, "Check any proxy or cache in front of it.");
  } catch (error) {
    const { message, hint } = failureFrom(error);
    // A bucket that locks every new object is a choice, and archiving works with it.
    return (error instanceof RefusedError ? warning : failure)(`${key} was left behind: ${message}`, hint ?? "");
  }
}

/** Refuses what `init` would refuse, without marking or claiming anything. */
export async function checkOwnership(context: Context, store: Store): Promise<Finding> {
  const { db } = context;
  const marker = await readMarker(store);
  if (marker) {
    await requireOwnMarker(context, store, marker);
    if ((await catalogVersion(db)) < CATALOG_VERSION)
      return ok("The store has this catalog's id. The rest is checked once the catalog has been upgraded");
    await examineOwnership(context, store);
    return ok("The store belongs to this catalog");
  }
  const hasCatalog = (await catalogVersion(db)) > 0;
  if (hasCatalog && (await usesStore(db))) throw unmarkedStore(store);
  await refuseStrayArchives(store);
  if (hasCatalog && (await readBinding(db)) && (await hasClaims(db))) {
    return warning(
      "The catalog was set up with another store, which holds none of its archives",
      "Check COLDTHREAD_STORE. If this store is the one you want, run `coldthread init`.",
    );
  }
  return ok("The store is unused; `coldthread init` or the first sweep will mark it");
}
