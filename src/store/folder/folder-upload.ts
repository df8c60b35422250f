import { createHash, randomBytes } from "node:crypto";
import { type FileHandle, link, lstat, open, rename, unlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import { RefusedError } from "../../base/errors.js";
import { UNFINISHED } from "../keys.js";
import type { FolderLocation } from "../location.js";
import type { ObjectRef, Upload } from "../store.js";
import type { Directories } from "./directories.js";
import { errorCode, explainFileError, nullIfMissing } from "./file-errors.js";
import type { Root } from "./root.js";

/** How the names of a key's temporary files begin. */
export function temporaryStem(key: string): string {
  return createHash("sha256").update(key).digest("hex");
}

/** The start of a key, as the end of a file name that stays under 255 bytes. */
function temporaryLabel(key: string): string {
  return encodeURIComponent(key).slice(0, 170);
}

export function isTemporaryUnder(name: string, prefix: string): boolean {
  return name.split(".").slice(2).join(".").startsWith(temporaryLabel(prefix));
}

export class FolderUpload implements Upload {
  private readonly temporary: string;
  private file: FileHandle | undefined;
  /** Steps run in order, and after one has failed so does every later one. */
  private steps: Promise<void> = Promise.resolve();
  private ended = false;

  constructor(
    private readonly folder: FolderLocation,
    private readonly directories: Directories,
    private readonly root: Root,
    private readonly key: string,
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
      await this.root.requireMounted();
      await this.directories.ensure(dirname(target));
      await this.moveTo(target);
      await this.directories.sync(dirname(target));
      await this.root.saw(this.key);
    });
    this.ended = true;
    await finished;
    return { key: this.key, versionId: null };
  }

  async abort(): Promise<void> {
    this.ended = true;
    await this.steps.catch(() => {});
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
    await this.root.requireMounted();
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
    await this.file?.close().catch(() => {});
    await unlink(this.temporary).catch(() => {});
  }
}
