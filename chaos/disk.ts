import { spawnSync } from "node:child_process";
import { appendFileSync, mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { onExit } from "../src/cli/demo/processes.js";
import { onCleanup } from "../test/support/cleanup.js";

/** What a folder store lies on. */
export interface Disk {
  folder: string;
  /** How it runs out of room; null if it cannot be made to. */
  method: "a full tmpfs" | "a file-size limit" | null;
  /** Takes the processes that write to it, and returns what makes room again. */
  fill(pids: number[]): () => void;
}

/** A small filesystem of its own where the user may mount one. */
export function createDisk(scratch: string, megabytes: number): Disk {
  const folder = join(scratch, "disk");
  mkdirSync(folder);
  if (!succeeds("mount", "-t", "tmpfs", "-o", `size=${megabytes}m`, "tmpfs", folder)) {
    return { folder, method: succeeds("prlimit", "--version") ? "a file-size limit" : null, fill: limitFiles };
  }
  const unmount = (): void => void succeeds("umount", "--lazy", folder);
  onCleanup(onExit(unmount));
  onCleanup(unmount);
  return { folder, method: "a full tmpfs", fill: () => addBallast(join(folder, "ballast"), megabytes) };
}

function addBallast(file: string, megabytes: number): () => void {
  try {
    appendFileSync(file, Buffer.alloc(megabytes << 20));
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ENOSPC") throw error;
  }
  return () => rmSync(file, { force: true });
}

function limitFiles(pids: number[]): () => void {
  const limit = (bytes: string): void => {
    for (const pid of pids) succeeds("prlimit", `--pid=${pid}`, `--fsize=${bytes}:`);
  };
  limit("200");
  return () => limit("unlimited");
}

function succeeds(program: string, ...args: string[]): boolean {
  return spawnSync(program, args, { stdio: "ignore" }).status === 0;
}
