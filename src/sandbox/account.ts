import { execFileSync } from "node:child_process";
import { chownSync, mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** Whom to run a program as, in the form that `spawn` takes. Empty means the current user. */
export interface Account {
  uid?: number;
  gid?: number;
}

export function isRoot(): boolean {
  return process.getuid?.() === 0;
}

/** Postgres and pgbouncer refuse to run as root, so root runs them as `nobody`. */
export function unprivilegedAccount(): Account {
  if (!isRoot()) return {};
  const id = (flag: string): number => Number(execFileSync("id", [flag, "nobody"], { encoding: "utf8" }));
  return { uid: id("-u"), gid: id("-g") };
}

/** A new temporary folder that only the account can enter. */
export function privateFolder(name: string, account: Account = {}): string {
  // Root's own TMPDIR may be closed to other users.
  const folder = mkdtempSync(join(account.uid === undefined ? tmpdir() : "/tmp", `coldthread-${name}-`));
  handOver(folder, account);
  return folder;
}

export function writePrivateFile(path: string, text: string, account: Account = {}): string {
  writeFileSync(path, text, { mode: 0o600 });
  handOver(path, account);
  return path;
}

function handOver(path: string, { uid, gid }: Account): void {
  if (uid !== undefined && gid !== undefined) chownSync(path, uid, gid);
}
