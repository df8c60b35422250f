import { createHash, randomBytes } from "node:crypto";
import { type FileHandle, link, lstat, open, readdir, rename, stat, unlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import { unescape as unescapeUrl } from "node:querystring";
import { chunksOf } from "../base/collections.js";
import { RefusedError, toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { Directories, errorCode, explainFileError, MountCheck, nullIfMissing } from "./folder-disk.js";
import {
  checkKey,
  checkPrefix,
  checkPrefixToDestroy,
  type Destroyed,
  type DestroyScope,
  type Download,
  type FolderLocation,
  isPortableKey,
  type ListedObject,
  type Lock,
  type ObjectFacts,
  type ObjectRef,
  type Protection,
  type Store,
  type StoreLog,
  UNFINISHED,
  type Upload,
  withRelease,
} from "./store.js";

const READ_BYTES = 256 * 1024;
const STATS_AT_ONCE = 64;

/** One file for each object. It keeps no versions or locks, and nothing in it is ever cold. */
export class FolderStore implements Store {
  readonly url: string;
  private readonly directories: Directories;
  private readonly mount: MountCheck;

  constructor(
    private readonly folder: FolderLocation,
    private readonly log?: StoreLog,
  ) {
    this.url = folder.url;
    this.directories = new Directories(folder.path);
    this.mount = new MountCheck(folder);
  }

  upload(key: string, _expectedBytes?: number, protection: Protection = {}): Upload {
    this.refuseProtection(protection);
    return new FolderUpload(this.folder, this.directories, this.mount, checkKey(key), this.log);
  }

  async download({ key }: ObjectRef): Promise<Download | null> {
    let file: FileHandle | null = null;
    try {
      file = await open(join(this.folder.path, checkKey(key)), "r").catch(nullIfMissing);
      const stats = await file?.stat();
      if (file && stats?.isFile()) {
        await this.mount.noteUse(key);
        return { body: withRelease(this.read(file, stats.size), file.close.bind(file)), versionId: null };
      }
      await file?.close();
      await this.mount.requireMounted();
      return null;
    } catch (error) {
      await file?.close();
      throw explainFileError(error, this.url);
    }
  }

  async inspect({ key }: ObjectRef): Promise<ObjectFacts | null> {
    try {
      const stats = await stat(join(this.folder.path, checkKey(key))).catch(nullIfMissing);
      if (!stats) await this.mount.requireMounted();
      return stats?.isFile() ? { bytes: stats.size, modifiedAt: stats.mtime, cold: false } : null;
    } catch (error) {
      throw explainFileError(error, this.url);
    }
  }

  async *list(prefix: string): AsyncGenerator<ListedObject> {
    try {
      yield* walk(this.folder.path, checkPrefix(prefix));
      await this.mount.requireMounted();
    } catch (error) {
      throw explainFileError(error, this.url);
    }
  }

  async remove(key: string): Promise<void> {
    const stem = temporaryStem(checkKey(key));
    // Temporary files go first, so that none of them can still become the object.
    await this.removeTemporaries((name) => name.startsWith(stem));
    await this.removeFile(join(this.folder.path, key));
  }

  removeUnfinished(before: Date): Promise<void> {
    return this.removeTemporaries(
      async (_name, path) => ((await lstat(path).catch(nullIfMissing))?.mtime ?? before) < before,
    );
  }

  async destroy(prefix: string, { only = () => true }: DestroyScope = {}): Promise<Destroyed> {
    checkPrefixToDestroy(prefix);
    await this.removeTemporaries((name) => isTemporaryUnder(name, prefix) && only(keyOfTemporary(name)));
    const destroyed: Destroyed = { removed: 0, remaining: [] };
    for await (const { key } of this.list(prefix)) {
      if (!only(key)) continue;
      await this.removeFile(join(this.folder.path, key));
      destroyed.removed++;
    }
    for await (const { key } of this.list(prefix)) {
      if (only(key)) destroyed.remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
    }
    return destroyed;
  }

  async extendLock(_object: ObjectRef, lock: Lock): Promise<void> {
    this.refuseProtection({ lock });
  }

  async setLegalHold(_object: ObjectRef, legalHold: boolean): Promise<void> {
    this.refuseProtection({ legalHold });
  }

  async protectionOf(): Promise<Protection> {
    return { legalHold: false };
  }

  async thaw(): Promise<void> {}

  close(): void {}

  private refuseProtection({ lock, legalHold }: Protection): void {
    if (!legalHold && !(lock && lock.until.getTime() > Date.now())) return;
    throw new UsageError(`${this.url} is a folder, which has no Object Lock`, {
      hint: "Use a bucket that was created with Object Lock, or set retention.objectLock to off.",
    });
  }

  private async removeTemporaries(isWanted: (name: string, path: string) => boolean | Promise<boolean>): Promise<void> {
    const unfinished = join(this.folder.path, UNFINISHED);
    const names = await readdir(unfinished)
      .catch(nullIfMissing)
      .catch((error: unknown) => Promise.reject(explainFileError(error, this.url)));
    for (const name of names ?? []) {
      const path = join(unfinished, name);
      if (await isWanted(name, path)) await this.removeFile(path);
    }
  }

  private async removeFile(path: string): Promise<void> {
    try {
      if ((await lstat(path).catch(nullIfMissing))?.isDirectory()) return;
      await unlink(path).catch(nullIfMissing);
      await this.directories.sync(dirname(path)).catch(nullIfMissing);
      await this.mount.requireMounted();
    } catch (error) {
      throw explainFileError(error, this.url);
    }
  }

  private async *read(file: FileHandle, size: number): AsyncGenerator<Uint8Array, void> {
    try {
      for (let position = 0; position < size; ) {
        const buffer = Buffer.allocUnsafe(Math.min(READ_BYTES, size - position));
        const { bytesRead } = await file.read(buffer, 0, buffer.length, position);
        if (bytesRead === 0) {
          const hint = "Check whether something else writes to this folder.";
          throw new UnavailableError(`A file in ${this.url} shrank while it was being read`, { hint });
        }
        position += bytesRead;
        yield buffer.subarray(0, bytesRead);
      }
    } catch (error) {
      throw explainFileError(error, this.url);
    } finally {
      await file.close();
    }
  }
}

/** How the names of a key's temporary files begin. */
function temporaryStem(key: string): string {
  return createHash("sha256").update(key).digest("hex");
}

/** The start of a key, as the end of a file name that stays under 255 bytes. */
function temporaryLabel(key: string): string {
  return encodeURIComponent(key).slice(0, 170);
}

function labelOfTemporary(name: string): string {
  return name.split(".").slice(2).join(".");
}

function isTemporaryUnder(name: string, prefix: string): boolean {
  return labelOfTemporary(name).startsWith(temporaryLabel(prefix));
}

/** As much of the key as the name has room for, which is all of any key that coldthread writes. */
function keyOfTemporary(name: string): string {
  return unescapeUrl(labelOfTemporary(name));
}

/** Writes to a temporary file, and gives it the key's name only once it is on disk. */
class FolderUpload implements Upload {
  private readonly temporary: string;
  private file: FileHandle | undefined;
  /** Steps run in order, and after one has failed so does every later one. */
  private steps: Promise<void> = Promise.resolve();
  private ended = false;

  constructor(
    private readonly folder: FolderLocation,
    private readonly directories: Directories,
    private readonly mount: MountCheck,
    private readonly key: string,
    private readonly log?: StoreLog,
  ) {
    const name = `${temporaryStem(key)}.${randomBytes(8).toString("hex")}.${temporaryLabel(key)}`;
    this.temporary = join(folder.path, UNFINISHED, name);
  }

  write(chunk: Uint8Array): Promise<void> {
    // Unlike `write`, `writeFile` goes on after a short write.
    return this.step((file) => file.writeFile(chunk));
  }

  async finish(): Promise<ObjectRef> {
    const target = join(this.folder.path, this.key);
    const finished = this.step(async (file) => {
      await file.sync();
      await file.close();
      await this.mount.requireMounted();
      await this.directories.ensure(dirname(target));
      await this.moveTo(target);
      await this.directories.sync(dirname(target));
      await this.mount.noteUse(this.key);
    });
    this.ended = true;
    await finished;
    return { key: this.key, versionId: null };
  }

  async abort(): Promise<void> {
    this.ended = true;
    // A step that failed has thrown to its own caller.
    await Promise.allSettled([this.steps]);
    await this.discard();
  }

  private step(work: (file: FileHandle) => Promise<void>): Promise<void> {
    if (this.ended) return this.steps.then(() => Promise.reject(new Error("The upload has ended")));
    this.steps = this.steps.then(async () => {
      try {
        this.file ??= await this.create();
        await work(this.file);
      } catch (error) {
        await this.discard();
        throw explainFileError(error, this.folder.url);
      }
    });
    return this.steps;
  }

  private async create(): Promise<FileHandle> {
    const file = await open(this.temporary, "wx", 0o600).catch(nullIfMissing);
    if (file) return file;
    await this.mount.requireMounted();
    await this.directories.ensure(dirname(this.temporary));
    return open(this.temporary, "wx", 0o600);
  }

  /** `rename` would replace an existing file; `link` refuses to, atomically. */
  private async moveTo(target: string): Promise<void> {
    try {
      await link(this.temporary, target);
    } catch (error) {
      if (await lstat(target).catch(nullIfMissing)) {
        throw new RefusedError(`${this.key} already exists in ${this.folder.url}`, {
          hint: "Objects are never overwritten. Check whether something else writes to this folder.",
        });
      }
      const hasNoHardLinks = ["EPERM", "ENOTSUP", "ENOSYS"].includes(errorCode(error));
      if (!hasNoHardLinks) throw error;
      return rename(this.temporary, target);
    }
    await unlink(this.temporary).catch(nullIfMissing);
  }

  private async discard(): Promise<void> {
    const warn = (error: unknown): void =>
      this.log?.warn({ key: this.key, error: toProblem(error).message }, "Could not remove an unfinished upload");
    await this.file?.close().catch(warn);
    await unlink(this.temporary).catch(nullIfMissing).catch(warn);
  }
}

/** The files whose keys start with `prefix`, in S3's order: by UTF-8 bytes. */
async function* walk(root: string, prefix: string): AsyncGenerator<ListedObject> {
  const parent = prefix.slice(0, prefix.lastIndexOf("/") + 1);
  const found = await stat(join(root, parent)).catch((error: unknown) =>
    // Part of the prefix is a file.
    errorCode(error) === "ENOTDIR" ? null : nullIfMissing(error),
  );
  // Coming from the root is slower, but tells a prefix with nothing under it from a root that is no folder.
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
