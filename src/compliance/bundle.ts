// The files of an evidence bundle, and how they are written to a folder.

import { createHash, createPublicKey, type KeyObject, sign } from "node:crypto";
import { mkdir, readdir, rm, rmdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { type Problem, UsageError } from "../base/errors.js";
import { printable, quoted } from "../base/text.js";
import type { ThreadName } from "../catalog/journal.js";
import type { ChainHead } from "../catalog/journal-chain.js";
import { describeSelection, type Selection } from "../core/select.js";
import { describeUnlabelled } from "../settings/where.js";

export const SUMS_FILE = "SHA256SUMS";
export const SIGNATURE_FILE = "SHA256SUMS.sig";
export const SIGNER_FILE = "signer.pem";
export const MANIFEST_FILE = "manifest.json";
export const README_FILE = "README.txt";
export const THREADS_FOLDER = "threads";
/** Marks a folder that an export is writing, or was killed while writing. */
export const UNFINISHED_FILE = "UNFINISHED.coldthread";
const TOP_LEVEL_NAMES = [SUMS_FILE, SIGNATURE_FILE, SIGNER_FILE, MANIFEST_FILE, README_FILE, THREADS_FOLDER];

const MAX_SLUG_LENGTH = 40;
/** A bundle contains conversations, so only the user who exported it may read it. */
const PRIVATE_FOLDER = { recursive: true, mode: 0o700 } as const;
const NEW_PRIVATE_FILE = { flag: "wx", mode: 0o600 } as const;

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
  /** Threads that lack a label that was asked for, and that are not in the bundle. */
  unlabelled: number;
  /** The SHA-256 of the signer's public key. */
  signer: string | null;
  journalHead: ChainHead;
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

/** Where a bundle goes: a folder, or one download. Files come one at a time, and the checksums last. */
export interface BundleSink {
  /**
   * `name` is a relative path of under 100 ASCII characters, so a plain tar header holds it. `body` has exactly `bytes`
   * bytes, unless it throws.
   */
  add(name: string, bytes: number, body: AsyncIterable<Uint8Array>): Promise<void>;
  finish(): Promise<void>;
  /** Discards what was added. If this throws, the export logs that and throws its own error. */
  abort(): Promise<void>;
}

/** Hands files to a sink, and ends with the checksums of them all. */
export class BundleWriter {
  bytes = 0;
  files = 0;
  private readonly sums: string[] = [];

  constructor(private readonly sink: BundleSink) {}

  /** Returns the file's SHA-256. */
  async add(name: string, bytes: number, body: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<string> {
    const hash = createHash("sha256");
    async function* hashed(): AsyncGenerator<Uint8Array> {
      for await (const chunk of body) {
        hash.update(chunk);
        yield chunk;
      }
    }
    await this.sink.add(name, bytes, hashed());
    const sha256 = hash.digest("hex");
    this.sums.push(`${sha256}  ${name}\n`);
    this.bytes += bytes;
    this.files++;
    return sha256;
  }

  addWhole(name: string, content: string | Buffer): Promise<string> {
    const bytes = Buffer.from(content);
    return this.add(name, bytes.length, [bytes]);
  }

  /** Returns the SHA-256 of the checksums, which stands for the whole bundle. */
  async close(signingKey: KeyObject | undefined): Promise<string> {
    // Listed like any file, so that the signature cannot go missing unnoticed.
    if (signingKey)
      await this.addWhole(SIGNER_FILE, createPublicKey(signingKey).export({ type: "spki", format: "pem" }));
    const sums = Buffer.from(this.sums.join(""));
    if (signingKey) await this.addWhole(SIGNATURE_FILE, sign(null, sums, signingKey));
    return this.addWhole(SUMS_FILE, sums);
  }
}

/** `folder` must be new, empty, or what a killed export left. */
export async function openFolderSink(folder: string): Promise<BundleSink> {
  if (folder === "") throw new UsageError("--out is empty", { hint: "Name a new or empty folder." });
  const removeBundleFiles = async (): Promise<void> => {
    for (const name of [...TOP_LEVEL_NAMES, UNFINISHED_FILE])
      await rm(join(folder, name), { recursive: true, force: true });
  };
  const withWriteError = <T>(work: () => Promise<T>): Promise<T> =>
    work().catch((cause: unknown) => {
      if (!(cause instanceof Error && "syscall" in cause && "code" in cause)) throw cause;
      const hint = "Give --out a new or empty folder that this user may write to, on a disk with room.";
      throw new UsageError(`Cannot write to ${quoted(folder)} (${cause.code})`, { hint, cause });
    });

  const created = await withWriteError(async () => {
    const made = await mkdir(folder, PRIVATE_FOLDER);
    const names = await readdir(folder);
    const isUnfinishedBundle =
      names.includes(UNFINISHED_FILE) && names.every((name) => [...TOP_LEVEL_NAMES, UNFINISHED_FILE].includes(name));
    if (isUnfinishedBundle) await removeBundleFiles();
    else if (names.length > 0)
      throw new UsageError(`${quoted(folder)} is not empty`, { hint: "Give --out a new folder." });
    await writeFile(join(folder, UNFINISHED_FILE), "This export has not finished. Run it again.\n", NEW_PRIVATE_FILE);
    return made !== undefined;
  });
  return {
    add: (name, _bytes, body) =>
      withWriteError(async () => {
        await mkdir(dirname(join(folder, name)), PRIVATE_FOLDER);
        await writeFile(join(folder, name), body, NEW_PRIVATE_FILE);
      }),
    finish: () => withWriteError(() => rm(join(folder, UNFINISHED_FILE))),
    async abort() {
      await removeBundleFiles();
      if (!created) return;
      await rmdir(folder).catch((error: NodeJS.ErrnoException) => {
        // Someone else has removed the folder meanwhile, or put files of their own in it.
        if (!["ENOENT", "ENOTEMPTY", "EEXIST"].includes(error.code ?? "")) throw error;
      });
    },
  };
}

/** The number keeps ids apart that differ only in case or punctuation, and keeps out names that Windows reserves. */
export function threadFolder(number: number, threadId: string): string {
  const slug = threadId
    .slice(0, MAX_SLUG_LENGTH)
    .replace(/[^A-Za-z0-9_]+/g, "-")
    .replace(/^-|-$/g, "");
  return `${THREADS_FOLDER}/${String(number).padStart(4, "0")}${slug && `-${slug}`}`;
}

/** For whoever is handed the bundle, and has never heard of coldthread. */
export function renderReadme({
  bundle,
  createdAt,
  actor,
  case: caseName,
  signer,
  threads,
  omitted,
  selection,
  unlabelled,
}: Manifest): string {
  const hasSeveralSchemas = (selection.schemas?.length ?? 0) > 1;
  const quote = (text: string): string => printable(JSON.stringify(text));
  return [
    `Evidence bundle ${bundle}`,
    `Exported by ${quote(actor)} at ${createdAt}${caseName === null ? "" : `, for case ${quote(caseName)}`}, with coldthread.`,
    `Asked for: ${describeSelection(selection)}.`,
    ...(selection.where
      ? [
          unlabelled > 0
            ? `${describeUnlabelled(unlabelled, selection.where)} None of them is in this bundle.`
            : "Every thread that could have matched had a value to judge it by.",
        ]
      : []),
    "",
    "Each conversation has a folder under threads/:",
    "  transcript.html  the conversation and every step of it; open it in a browser",
    "  transcript.txt   the same as plain text",
    "  journal.jsonl    who archived, restored, read, held or exported it, and when",
    "  *.tar.zst[.age]  the database rows that the transcripts were made from",
    "",
    "To check that no listed file has changed, run this in the bundle's folder:",
    "  sha256sum -c SHA256SUMS",
    ...(signer
      ? [
          "To check the signature, and then that its key is the one that the sender told you of:",
          "  openssl pkeyutl -verify -pubin -inkey signer.pem -rawin -in SHA256SUMS -sigfile SHA256SUMS.sig",
          "  openssl pkey -pubin -in signer.pem -outform DER | sha256sum",
        ]
      : ["The bundle is not signed. Ask the sender for the SHA-256 of SHA256SUMS, and compare it."]),
    "`coldthread verify --bundle .` also finds files that were added.",
    "",
    "Conversations:",
    ...threads.map(
      ({ folder, schema, threadId, complete }) =>
        `  ${folder}  ${quote(threadId)}${hasSeveralSchemas ? ` in ${quote(schema)}` : ""}${complete ? "" : "  (transcript not complete)"}`,
    ),
    ...(omitted.length > 0 ? ["", "Asked for, but left out:"] : []),
    ...omitted.map(({ threadId, message }) => `  ${quote(threadId)}: ${printable(message)}`),
    "",
  ].join("\n");
}
