import { mkdir, open } from "node:fs/promises";
import { dirname } from "node:path";
import { errorCode } from "./file-errors.js";

const MAX_REMEMBERED = 100_000;

/** Makes directories, and changes to their entries, survive a power cut. */
export class Directories {
  private readonly anchored = new Map<string, Promise<void>>();
  private readonly running = new Map<string, Promise<void>>();
  private readonly waiting = new Map<string, Promise<void>>();

  constructor(private readonly root: string) {}

  /** Creates the directory if need be. Afterwards every entry on the way to it is on disk. */
  async ensure(path: string): Promise<void> {
    const firstMade = await mkdir(path, { recursive: true, mode: 0o700 });
    if (this.anchored.size > MAX_REMEMBERED) this.anchored.clear();
    const steps: Promise<void>[] = [];
    for (let step = path; step !== dirname(step); step = dirname(step)) {
      const isNew = firstMade !== undefined && step.length >= firstMade.length;
      // One that is already there may come from a process that was killed before it synced.
      if (isNew || !this.anchored.has(step)) this.anchored.set(step, this.anchor(step));
      steps.push(this.anchored.get(step) as Promise<void>);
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

  private async anchor(path: string): Promise<void> {
    try {
      await this.sync(dirname(path));
    } catch (error) {
      // Directories above the store may be closed to this user, or on a read-only file system.
      if (path.length <= this.root.length && ["EACCES", "EPERM", "EROFS"].includes(errorCode(error))) return;
      this.anchored.delete(path);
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
