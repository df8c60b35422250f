import { randomBytes, randomUUID } from "node:crypto";
import { DamagedError, RefusedError } from "../base/errors.js";
import { MARKER_KEY } from "./object-names.js";
import { getBytes, putBytes } from "./small-objects.js";
import type { Store } from "./store.js";

const FORMAT = "coldthread-store";
const VERSION = 1;
const RESALTED = "resalted-";

/** What makes a store the same store wherever its objects are copied to. */
export interface StoreIdentity {
  id: string;
  /** Hex. */
  salt: string;
}

export function newIdentity(): StoreIdentity {
  return { id: randomUUID(), salt: randomBytes(32).toString("hex") };
}

/** For a store whose archives are named with a salt that is lost. */
export function replacementIdentity(): StoreIdentity {
  const { id, salt } = newIdentity();
  return { id: RESALTED + id, salt };
}

/** Whether every key in the store was made with this identity's salt. */
export function hasOneSalt({ id }: StoreIdentity): boolean {
  return !id.startsWith(RESALTED);
}

/** With `key`, reads a copy of the marker. */
export async function readMarker(store: Store, key: string = MARKER_KEY): Promise<StoreIdentity | null> {
  const bytes = await getBytes(store, { key }, 1 << 16);
  if (!bytes) return null;
  const { format, version, id, salt } = parse(bytes.toString());
  if (format === FORMAT && typeof version === "number" && version !== VERSION) {
    throw new RefusedError(`${store.url} is a store of version ${version}`, { hint: "Upgrade coldthread." });
  }
  if (format !== FORMAT || typeof id !== "string" || typeof salt !== "string" || !/^[0-9a-f]{64}$/.test(salt)) {
    throw new DamagedError(`${MARKER_KEY} in ${store.url} cannot be read`, {
      hint: "Remove it, then run `coldthread rebuild`.",
    });
  }
  return { id, salt };
}

export function markerBytes({ id, salt }: StoreIdentity): Buffer {
  return Buffer.from(`${JSON.stringify({ format: FORMAT, version: VERSION, id, salt }, null, 2)}\n`);
}

export async function writeMarker(store: Store, identity: StoreIdentity): Promise<void> {
  try {
    await putBytes(store, MARKER_KEY, markerBytes(identity));
  } catch (error) {
    // Another process of the same catalog may have got there first.
    if ((await readMarker(store))?.id !== identity.id) throw error;
  }
}

function parse(text: string): Record<string, unknown> {
  try {
    return { ...JSON.parse(text) };
  } catch (error) {
    // The caller reports a marker without its fields as damaged.
    if (error instanceof SyntaxError) return {};
    throw error;
  }
}
