// What the folder store must know of its disk: how to make a change durable, whether it is mounted, and what its errors mean.
import { mkdir, open, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { LRUCache } from "lru-cache";
import { ColdthreadError, UnavailableError, UsageError } from "../base/errors.js";
import { MARKER_KEY } from "./layout.js";
import type { FolderLocation } from "./store.js";

/** Makes directories, and changes to their entries, survive a power cut. */
export class Directories {
  /** By directory. One that has dropped out is merely synced again. */
  private readonly entrySyncs = new LRUCache<string, Promise<void>>({ max: 10_000 });
  private readonly running = new Map<string, Promise<void>>();
  private readonly waiting = new Map<string, Promise<void>>();

  constructor(private readonly root: string) {}

  /** Creates the directory if need be. Afterwards every entry on the way to it is on disk. */
  async ensure(path: string): Promise<void> {
    const firstMade = await mkdir(path, { recursive: true, mode: 0o700 });
    const steps: Promise<void>[] = [];
    for (let step = path; step !== dirname(step); step = dirname(step)) {
      const isNew = firstMade !== undefined && step.length >= firstMade.length;
      // One that is already there may come from a process that was killed before it synced.
      if (isNew || !this.entrySyncs.has(step)) this.entrySyncs.set(step, this.syncEntry(step));
      steps.push(this.entrySyncs.get(step) as Promise<void>);
    }
    await Promise.all(steps);
  }

  /** Resolves after a sync that began after this call. Callers who arrive during one share the next. */
  sync(path: string): Promise<void> {
    const waiting = this.waiting.get(path);
    if (waiting) return waiting;
    const running = this.running.get(path);
    if (!running) return this.start(path);
    const startNext = (): Promise<void> => {
      this.waiting.delete(path);
      return this.start(path);
    };
    const next = running.then(startNext, startNext);
    this.waiting.set(path, next);
    return next;
  }

  private start(path: string): Promise<void> {
    const sync = syncDirectory(path).finally(() => this.running.delete(path));
    this.running.set(path, sync);
    return sync;
  }

  /** Puts the directory's own entry in its parent on disk. */
  private async syncEntry(path: string): Promise<void> {
    try {
      await this.sync(dirname(path));
    } catch (error) {
      // Directories above the store may be closed to this user, or on a read-only file system.
      if (path.length <= this.root.length && ["EACCES", "EPERM", "EROFS"].includes(errorCode(error))) return;
      this.entrySyncs.delete(path);
      throw error;
    }
  }
}

async function syncDirectory(path: string): Promise<void> {
  if (process.platform === "win32") return;
  const directory = await open(path, "r");
  try {
    await directory.sync();
  } catch (error) {
    // Some network file systems have no directory sync.
    if (!["EINVAL", "ENOTSUP"].includes(errorCode(error))) throw error;
  } finally {
    await directory.close();
  }
}

/**
 * When a disk is unmounted, its path leads to an empty folder, which takes every write and has nothing to erase. So once
 * the store's marker has been seen, the path must keep leading to that folder, or to another that has a marker.
 */
export class MountCheck {
  /** The device and inode of the folder in which the marker was seen. */
  private knownIdentity: string | undefined;

  constructor(private readonly folder: FolderLocation) {}

  /** Says that the object with this key has just been read or written. */
  async noteUse(key: string): Promise<void> {
    if (key === MARKER_KEY && this.knownIdentity === undefined) this.knownIdentity = await this.identity();
  }

  async requireMounted(): Promise<void> {
    if (this.knownIdentity === undefined) return;
    const identity = await this.identity();
    if (identity === this.knownIdentity) return;
    // A network share that is mounted again has another device number.
    if (await stat(join(this.folder.path, MARKER_KEY)).catch(nullIfMissing)) {
      if (identity !== undefined && identity === (await this.identity())) {
        this.knownIdentity = identity;
        return;
      }
    }
    throw new UnavailableError(`${this.folder.url} is no longer the folder that holds the store`, {
      hint: "Check that its disk is mounted.",
    });
  }

  private async identity(): Promise<string | undefined> {
    const stats = await stat(this.folder.path, { bigint: true }).catch(nullIfMissing);
    return stats ? `${stats.dev}/${stats.ino}` : undefined;
  }
}

export function errorCode(error: unknown): string {
  return error instanceof Error && "code" in error ? String(error.code) : "";
}

/** For `catch`: null where the path does not exist. */
export function nullIfMissing(error: unknown): null {
  if (errorCode(error) === "ENOENT") return null;
  throw error;
}

export function explainFileError(cause: unknown, url: string): unknown {
  const code = errorCode(cause);
  if (cause instanceof ColdthreadError || !/^E[A-Z]+$/.test(code)) return cause;
  if (["ENOSPC", "EDQUOT", "EFBIG"].includes(code)) {
    const hint = "Free some space, then run it again.";
    return new UnavailableError(`No room is left on the disk under ${url} (${code})`, { hint, cause });
  }
  if (["EACCES", "EPERM", "EROFS"].includes(code)) {
    const hint = "Let this user read and write the folder, or change COLDTHREAD_STORE.";
    return new UsageError(`No permission to use ${url} (${code})`, { hint, cause });
  }
  if (["ENOTDIR", "EEXIST", "ELOOP", "ENAMETOOLONG"].includes(code)) {
    return new UsageError(`${url} cannot be used as a folder (${code})`, { hint: "Check COLDTHREAD_STORE.", cause });
  }
  return new UnavailableError(`Cannot use ${url} (${code})`, { hint: "Check the disk, then run it again.", cause });
}
