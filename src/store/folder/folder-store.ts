import { type FileHandle, lstat, open, readdir, stat, unlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import { UnavailableError, UsageError } from "../../base/errors.js";
import { checkKey, checkPrefix, checkPrefixToDestroy, UNFINISHED } from "../keys.js";
import type { FolderLocation } from "../location.js";
import { releasing } from "../releasing.js";
import type {
  Destroyed,
  Download,
  ListedObject,
  Lock,
  ObjectFacts,
  ObjectRef,
  Protection,
  Store,
  Upload,
} from "../store.js";
import { Directories } from "./directories.js";
import { explainFileError, nullIfMissing } from "./file-errors.js";
import { FolderUpload, isTemporaryUnder, temporaryStem } from "./folder-upload.js";
import { Root } from "./root.js";
import { walk } from "./walk.js";

const READ_BYTES = 256 * 1024;

/** One file for each object. It keeps no versions or locks, and nothing in it is ever cold. */
export class FolderStore implements Store {
  readonly url: string;
  private readonly directories: Directories;
  private readonly root: Root;

  constructor(private readonly folder: FolderLocation) {
    this.url = folder.url;
    this.directories = new Directories(folder.path);
    this.root = new Root(folder);
  }

  upload(key: string, _expectedBytes?: number, protection: Protection = {}): Upload {
    this.refuse(protection);
    return new FolderUpload(this.folder, this.directories, this.root, checkKey(key));
  }

  async download({ key }: ObjectRef): Promise<Download | null> {
    let file: FileHandle | null = null;
    try {
      file = await open(join(this.folder.path, checkKey(key)), "r").catch(nullIfMissing);
      const stats = await file?.stat();
      if (file && stats?.isFile()) {
        await this.root.saw(key);
        return { body: releasing(this.read(file, stats.size), file.close.bind(file)), versionId: null };
      }
      await file?.close();
      await this.root.requireMounted();
      return null;
    } catch (error) {
      await file?.close();
      throw explainFileError(error, this.url);
    }
  }

  async inspect({ key }: ObjectRef): Promise<ObjectFacts | null> {
    try {
      const stats = await stat(join(this.folder.path, checkKey(key))).catch(nullIfMissing);
      if (!stats) await this.root.requireMounted();
      return stats?.isFile() ? { bytes: stats.size, modifiedAt: stats.mtime, cold: false } : null;
    } catch (error) {
      throw explainFileError(error, this.url);
    }
  }

  async *list(prefix: string): AsyncGenerator<ListedObject> {
    try {
      yield* walk(this.folder.path, checkPrefix(prefix));
      await this.root.requireMounted();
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

  async destroy(prefix: string): Promise<Destroyed> {
    checkPrefixToDestroy(prefix);
    await this.removeTemporaries((name) => isTemporaryUnder(name, prefix));
    const destroyed: Destroyed = { removed: 0, remaining: [] };
    for await (const { key } of this.list(prefix)) {
      await this.removeFile(join(this.folder.path, key));
      destroyed.removed++;
    }
    for await (const { key } of this.list(prefix)) {
      destroyed.remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
    }
    return destroyed;
  }

  async extendLock(_object: ObjectRef, lock: Lock): Promise<void> {
    this.refuse({ lock });
  }

  async setLegalHold(_object: ObjectRef, legalHold: boolean): Promise<void> {
    this.refuse({ legalHold });
  }

  async protectionOf(): Promise<Protection> {
    return { legalHold: false };
  }

  async thaw(): Promise<void> {}

  close(): void {}

  private refuse({ lock, legalHold }: Protection): void {
    if (!legalHold && !(lock && lock.until.getTime() > Date.now())) return;
    throw new UsageError(`${this.url} is a folder, which has no Object Lock`, {
      hint: "Use a bucket that was created with Object Lock, or set retention.objectLock to off.",
    });
  }

  private async removeTemporaries(isWanted: (name: string) => boolean): Promise<void> {
    const unfinished = join(this.folder.path, UNFINISHED);
    const names = await readdir(unfinished)
      .catch(nullIfMissing)
      .catch((error: unknown) => Promise.reject(explainFileError(error, this.url)));
    for (const name of names?.filter(isWanted) ?? []) await this.removeFile(join(unfinished, name));
  }

  private async removeFile(path: string): Promise<void> {
    try {
      if ((await lstat(path).catch(nullIfMissing))?.isDirectory()) return;
      await unlink(path).catch(nullIfMissing);
      await this.directories.sync(dirname(path)).catch(nullIfMissing);
      await this.root.requireMounted();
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
