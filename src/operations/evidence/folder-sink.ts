import { mkdir, readdir, rm, rmdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { UsageError } from "../../errors.js";
import { quoted } from "../../text.js";
import { MANIFEST, README, SIGNATURE, SIGNER, SUMS, THREADS, UNFINISHED } from "./layout.js";
import type { BundleSink } from "./sink.js";

/** A bundle holds conversations, so only its owner may read it. */
const FOLDER = { recursive: true, mode: 0o700 } as const;
const FILE = { flag: "wx", mode: 0o600 } as const;
const CONTENTS = [SUMS, SIGNATURE, SIGNER, MANIFEST, README, THREADS];

/** `folder` must be new, empty, or what a killed export left. */
export async function openFolderSink(folder: string): Promise<BundleSink> {
  if (folder === "") throw new UsageError("--out is empty", { hint: "Name a new or empty folder." });
  const clear = async (): Promise<void> => {
    for (const name of [...CONTENTS, UNFINISHED]) await rm(join(folder, name), { recursive: true, force: true });
  };
  const explained = <T>(work: () => Promise<T>): Promise<T> =>
    work().catch((cause: unknown) => {
      if (!(cause instanceof Error && "syscall" in cause && "code" in cause)) throw cause;
      const hint = "Give --out a new or empty folder that this user may write to, on a disk with room.";
      throw new UsageError(`Cannot write to ${quoted(folder)} (${cause.code})`, { hint, cause });
    });

  const created = await explained(async () => {
    const made = await mkdir(folder, FOLDER);
    const names = await readdir(folder);
    const leftOver = names.includes(UNFINISHED) && names.every((name) => [...CONTENTS, UNFINISHED].includes(name));
    if (leftOver) await clear();
    else if (names.length > 0)
      throw new UsageError(`${quoted(folder)} is not empty`, { hint: "Give --out a new folder." });
    await writeFile(join(folder, UNFINISHED), "This export has not finished. Run it again.\n", FILE);
    return made !== undefined;
  });
  return {
    add: (name, _bytes, body) =>
      explained(async () => {
        await mkdir(dirname(join(folder, name)), FOLDER);
        await writeFile(join(folder, name), body, FILE);
      }),
    finish: () => explained(() => rm(join(folder, UNFINISHED))),
    async abort() {
      await clear().catch(() => {});
      if (created) await rmdir(folder).catch(() => {});
    },
  };
}
