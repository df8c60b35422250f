import { lstat, open, rename, rm } from "node:fs/promises";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";

type Write = (text: string) => Promise<void>;

const FLUSH_CHARACTERS = 1 << 16;

/**
 * Lets `work` write a file that only its owner may read. An earlier file is replaced only once `work` has succeeded.
 * With no path, `work` gets nothing to write with.
 */
export async function writingTo<T>(path: string | undefined, work: (write?: Write) => Promise<T>): Promise<T> {
  if (path === undefined) return work();
  const explain = (cause: NodeJS.ErrnoException): never => {
    const hint = "Name a file in a folder that exists, and that this user may write to.";
    throw new UsageError(`Cannot write ${quoted(path)} (${cause.code})`, { hint, cause });
  };
  // A pipe, a device or a link must not be replaced.
  const direct = path === "" || (await lstat(path).catch(() => null))?.isFile() === false;
  const draft = direct ? path : `${path}.${process.pid}.unfinished`;
  const file = await open(draft, direct ? "w" : "wx", 0o600).catch(explain);
  let pending = "";
  const flush = async (): Promise<void> => {
    await file.writeFile(pending).catch(explain);
    pending = "";
  };
  try {
    const result = await work(async (text) => {
      pending += text;
      if (pending.length >= FLUSH_CHARACTERS) await flush();
    });
    await flush();
    await file.close();
    if (!direct) await rename(draft, path).catch(explain);
    return result;
  } finally {
    await file.close();
    if (!direct) await rm(draft, { force: true });
  }
}
