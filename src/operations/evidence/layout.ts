import type { Head } from "../../catalog/journal-chain.js";
import type { ThreadName } from "../../catalog/journal-names.js";
import type { Problem } from "../../errors.js";
import type { Selection } from "../selection/select.js";

export const SUMS = "SHA256SUMS";
export const SIGNATURE = "SHA256SUMS.sig";
export const SIGNER = "signer.pem";
export const MANIFEST = "manifest.json";
export const README = "README.txt";
export const THREADS = "threads";
/** In a folder that an export is writing, or was killed in. */
export const UNFINISHED = "UNFINISHED.coldthread";

const MAX_SLUG = 40;

/** The number keeps ids apart that differ only in case or punctuation, and keeps out names that Windows reserves. */
export function threadFolder(number: number, threadId: string): string {
  const slug = threadId
    .slice(0, MAX_SLUG)
    .replace(/[^A-Za-z0-9_]+/g, "-")
    .replace(/^-|-$/g, "");
  return `${THREADS}/${String(number).padStart(4, "0")}${slug && `-${slug}`}`;
}

/** `manifest.json`. */
export interface Manifest {
  format: "coldthread-bundle";
  version: 1;
  bundle: string;
  createdAt: string;
  actor: string;
  case: string | null;
  /** Of the first thread. Each has its own. */
  schema: string;
  /** What was asked for. */
  selection: Selection;
  /** Threads that its labels could not judge, and that are not in the bundle. */
  unlabelled: number;
  /** The key's fingerprint. */
  signer: string | null;
  journalHead: Head;
  threads: {
    schema: string;
    threadId: string;
    digest: string;
    folder: string;
    readAt: Date;
    complete: boolean;
    archives: string[];
  }[];
  omitted: (Problem & ThreadName)[];
}
