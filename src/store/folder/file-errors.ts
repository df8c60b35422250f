import { ColdthreadError, UnavailableError, UsageError } from "../../base/errors.js";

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
