// What lies where in a store: the keys of archives and their companions, and the marker that identifies the store.
import { createHash, randomBytes, randomUUID } from "node:crypto";
import { DamagedError, RefusedError } from "../base/errors.js";
import { getBytes, putBytes, type Store } from "./store.js";

export const MARKER_KEY = "coldthread.json";
export const THREADS_PREFIX = "threads/";
export const CLAIMS_PREFIX = "claims/";
export const HOLDS_PREFIX = "holds/";
export const ERASURES_PREFIX = "erasures/";

/** Names a thread without giving its id away. */
export function threadDigest(salt: string, schema: string, threadId: string): string {
  return createHash("sha256").update(Buffer.from(salt, "hex")).update(`${schema}\0${threadId}`).digest("hex");
}

/** A key that has never been used. */
export function newArchiveKey(digest: string, generation: number, encrypted = false): string {
  return `${generationStem(digest, generation)}-${randomBytes(8).toString("hex")}.tar.zst${encrypted ? ".age" : ""}`;
}

export function isEncryptedKey(key: string): boolean {
  return key.endsWith(".age");
}

export function threadPrefix(digest: string): string {
  return `${THREADS_PREFIX}${digest.slice(0, 2)}/${digest}/`;
}

/** What the keys of one generation start with. */
export function generationStem(digest: string, generation: number): string {
  return `${threadPrefix(digest)}${String(generation).padStart(6, "0")}`;
}

/** What the key of an archive, or of a forgotten mark, says. */
export interface ThreadKey {
  digest: string;
  generation: number;
  isMark: boolean;
}

const THREAD_KEY =
  /^threads\/([0-9a-f]{2})\/(\1[0-9a-f]{62})\/(\d{6,9})(-[0-9a-f]{16}\.tar\.zst(?:\.age)?|\.forgotten)$/;

/** Null for any other key. */
export function parseThreadKey(key: string): ThreadKey | null {
  const [, , digest, generation, ending] = THREAD_KEY.exec(key) ?? [];
  if (digest === undefined || Number(generation) === 0) return null;
  return { digest, generation: Number(generation), isMark: ending === ".forgotten" };
}

/** Its presence says that the user deleted the chat which ends with this archive. */
export function forgottenKeyOf(archiveKey: string): string {
  return archiveKey.replace(/-[^/]*$/, ".forgotten");
}

/** For labels that were learnt after the archive was written. It begins as the archive's key does, so an erasure finds it. */
export function newLabelFileKey(archiveKey: string): string {
  return `${archiveKey}.labels-${randomBytes(8).toString("hex")}`;
}

/** The key of the archive that a label file belongs to. Undefined for any other key. */
export function archiveOfLabelFile(key: string): string | undefined {
  return /^(.+)\.labels-[0-9a-f]{16}$/.exec(key)?.[1];
}

/** For what another database did to the store, and a rebuild has set aside. It too begins as the object's key does. */
export function setAsideKey(key: string, fork: string): string {
  return `${key}.fork-${fork}`;
}

export function newForkId(): string {
  return randomBytes(8).toString("hex");
}

/** Undefined for any other key. */
export function parseSetAsideKey(setAside: string): { key: string; fork: string } | undefined {
  const [, key, fork] = /^(.+)\.fork-([0-9a-f]{16})$/.exec(setAside) ?? [];
  return key && fork ? { key, fork } : undefined;
}

const FORMAT = "coldthread-store";
const VERSION = 1;
const LOST_SALT_PREFIX = "resalted-";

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
  return { id: LOST_SALT_PREFIX + id, salt };
}

/** Whether every key in the store was made with this identity's salt. */
export function hasOneSalt({ id }: StoreIdentity): boolean {
  return !id.startsWith(LOST_SALT_PREFIX);
}

/** With `key`, reads a copy of the marker. */
export async function readMarker(store: Store, key: string = MARKER_KEY): Promise<StoreIdentity | null> {
  const bytes = await getBytes(store, { key }, 1 << 16);
  if (!bytes) return null;
  const { format, version, id, salt } = parseFields(bytes.toString());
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

function parseFields(text: string): Record<string, unknown> {
  try {
    return { ...JSON.parse(text) };
  } catch (error) {
    // The caller reports a marker without its fields as damaged.
    if (error instanceof SyntaxError) return {};
    throw error;
  }
}
