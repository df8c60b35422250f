import { createHash, createPublicKey, type KeyObject, verify } from "node:crypto";
import { createReadStream } from "node:fs";
import { lstat, readdir, readFile, stat } from "node:fs/promises";
import { join } from "node:path";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { MAX_LISTED } from "../core/outcomes.js";
import { unreadable } from "../settings/text-file.js";
import { MANIFEST_FILE, SIGNATURE_FILE, SIGNER_FILE, SUMS_FILE } from "./bundle.js";
import { hashPublicKey } from "./signing-keys.js";

export interface BundleVerdict {
  /** Files that were read. */
  checked: number;
  damaged: number;
  /** The list stops at `LISTED`. */
  damages: { file: string; message: string }[];
  /** Of `SHA256SUMS`, to compare with the export's output or the journal. */
  sha256: string | null;
  /** The SHA-256 of the public key whose signature is valid. */
  signer: string | null;
  /** That key was the caller's, not merely the one in the bundle. */
  trusted: boolean;
}

type ReportDamage = (file: string, what: string) => void;

const MAX_WHOLE_BYTES = 256 << 20;
const SUM_LINE = /^([0-9a-f]{64}) {2}([\w./-]+)\n$/;

/** Needs no database or store. With `publicKey`, the bundle must be signed by it. */
export async function verifyBundle(folder: string, publicKey?: KeyObject): Promise<BundleVerdict> {
  const verdict: BundleVerdict = { checked: 0, damaged: 0, damages: [], sha256: null, signer: null, trusted: false };
  const reportDamage: ReportDamage = (file, what) => {
    if (verdict.damaged++ < MAX_LISTED) verdict.damages.push({ file, message: `${quoted(file)} ${what}` });
  };
  try {
    if (!(await stat(folder)).isDirectory()) {
      throw new UsageError(`${quoted(folder)} is not a folder`, { hint: "Unpack the bundle, and name its folder." });
    }
    const sums = await readWhole(folder, SUMS_FILE);
    if (!sums) {
      reportDamage(SUMS_FILE, "is missing, so this is no bundle or not a whole one");
      return verdict;
    }
    verdict.sha256 = createHash("sha256").update(sums).digest("hex");
    const listed = parseSums(sums, reportDamage);
    if (!listed) return verdict;
    const signed = listed.has(SIGNER_FILE);
    // Only what the walk finds is opened, so no line of the list can lead out of the folder.
    for await (const { name, isFile } of walkFolder(folder, "")) {
      const expected = listed.get(name);
      listed.delete(name);
      if (isFile && (name === SUMS_FILE || (name === SIGNATURE_FILE && signed))) verdict.checked++;
      else if (expected === undefined) reportDamage(name, "was added: the bundle does not list it");
      else if (!isFile) reportDamage(name, "is not a plain file");
      else {
        verdict.checked++;
        if ((await sha256Of(join(folder, name))) !== expected) reportDamage(name, "does not match its checksum");
      }
    }
    for (const name of listed.keys()) reportDamage(name, "is missing");
    if (signed) verdict.signer = await checkSignature(folder, sums, publicKey, reportDamage);
    else if (publicKey) reportDamage(SIGNATURE_FILE, "is missing: the bundle is not signed");
    return { ...verdict, trusted: publicKey !== undefined && verdict.signer !== null };
  } catch (error) {
    throw error instanceof Error && "syscall" in error
      ? unreadable(quoted(String(Object(error).path ?? folder)), error)
      : error;
  }
}

/** Only the form that `export` writes is taken, so that no changed byte can mean the same. */
function parseSums(sums: Buffer, reportDamage: ReportDamage): Map<string, string> | null {
  const listed = new Map<string, string>();
  for (const [at, line] of sums
    .toString("latin1")
    .split(/(?<=\n)/)
    .entries()) {
    const [, sha256, name] = SUM_LINE.exec(line) ?? [];
    if (sha256 && name && !listed.has(name) && name !== SUMS_FILE && name !== SIGNATURE_FILE) listed.set(name, sha256);
    else {
      reportDamage(
        SUMS_FILE,
        `has been changed at line ${at + 1}${line.endsWith("\r\n") ? ", which now ends in CRLF" : ""}`,
      );
      return null;
    }
  }
  if (!listed.has(MANIFEST_FILE)) reportDamage(SUMS_FILE, `does not list ${MANIFEST_FILE}`);
  return listed;
}

async function checkSignature(
  folder: string,
  sums: Buffer,
  publicKey: KeyObject | undefined,
  reportDamage: ReportDamage,
): Promise<string | null> {
  const [signature, pem] = [await readWhole(folder, SIGNATURE_FILE), await readWhole(folder, SIGNER_FILE)];
  const enclosed = pem && parseKey(pem);
  const key = publicKey ?? enclosed;
  if (!signature) reportDamage(SIGNATURE_FILE, "is missing");
  else if (!key) reportDamage(SIGNER_FILE, "is no Ed25519 key");
  else if (verify(null, sums, key, signature)) return hashPublicKey(key);
  else if (enclosed && !enclosed.equals(key)) reportDamage(SIGNATURE_FILE, "was not made with the key that was given");
  else reportDamage(SIGNATURE_FILE, `is not a signature of this ${SUMS_FILE}`);
  return null;
}

function parseKey(pem: Buffer): KeyObject | null {
  try {
    const key = createPublicKey(pem);
    return key.asymmetricKeyType === "ed25519" ? key : null;
  } catch {
    // Parsing throws when the file is no key, which the caller reports as damage.
    return null;
  }
}

/** Follows no link. An empty folder is given as an entry of its own. */
async function* walkFolder(root: string, path: string): AsyncGenerator<{ name: string; isFile: boolean }> {
  const entries = await readdir(join(root, path), { withFileTypes: true });
  if (entries.length === 0) yield { name: path, isFile: false };
  for (const entry of entries) {
    const name = path ? `${path}/${entry.name}` : entry.name;
    if (entry.isDirectory()) yield* walkFolder(root, name);
    else yield { name, isFile: entry.isFile() };
  }
}

/** Null unless it is a plain file of a size that a bundle can have. */
async function readWhole(folder: string, name: string): Promise<Buffer | null> {
  const path = join(folder, name);
  const found = await lstat(path).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw error;
  });
  return found?.isFile() && found.size <= MAX_WHOLE_BYTES ? readFile(path) : null;
}

async function sha256Of(path: string): Promise<string> {
  const hash = createHash("sha256");
  for await (const chunk of createReadStream(path)) hash.update(chunk);
  return hash.digest("hex");
}
