import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import type { Selection } from "../selection.js";
import { ApiError } from "./client.js";

export interface Bundle {
  /** Of `SHA256SUMS`, as in the journal. */
  sha256: string;
  /** What the console shows of `manifest.json`. */
  manifest: {
    selection: Selection;
    threads: { complete: boolean }[];
    omitted: { schema: string; threadId: string; message: string }[];
    unlabelled: number;
    signer: string | null;
  };
}

const BLOCK = 512;
/** Each read of a blob is slow, so one takes in many headers. */
const WINDOW = 1024 * 1024;

/**
 * Reads a bundle's account of itself from the very bytes that are saved. No response header could carry it, since the
 * server knows it only once the stream has ended. The browser's own SHA-256 is missing on a page without HTTPS.
 */
export async function readBundle(tar: Blob): Promise<Bundle> {
  const files = await filesOf(tar);
  const [sums, manifest] = [files.get("SHA256SUMS"), files.get("manifest.json")];
  if (!sums || !manifest) throw new ApiError("failed", "The download is not whole, so nothing was saved. Try again.");
  return { sha256: bytesToHex(sha256(await bytesOf(sums))), manifest: JSON.parse(await manifest.text()) };
}

/** Only for the server's own tar files, which have short names and plain files. */
async function filesOf(tar: Blob): Promise<Map<string, Blob>> {
  const files = new Map<string, Blob>();
  const decoder = new TextDecoder();
  let read = { from: 0, bytes: new Uint8Array() };
  for (let at = 0; at + BLOCK <= tar.size; ) {
    if (at + BLOCK > read.from + read.bytes.length)
      read = { from: at, bytes: await bytesOf(tar.slice(at, at + WINDOW)) };
    const header = read.bytes.subarray(at - read.from);
    const [name = ""] = decoder.decode(header.subarray(0, 100)).split("\0");
    if (name === "") return files;
    const size = Number.parseInt(decoder.decode(header.subarray(124, 136)), 8);
    files.set(name, tar.slice(at + BLOCK, at + BLOCK + size));
    at += BLOCK + Math.ceil(size / BLOCK) * BLOCK;
  }
  // Without its closing blocks the last file may be cut short.
  return new Map();
}

async function bytesOf(blob: Blob): Promise<Uint8Array<ArrayBuffer>> {
  return new Uint8Array(await blob.arrayBuffer());
}
