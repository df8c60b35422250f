// Encrypts and decrypts files of https://age-encryption.org/v1. The `age-encryption` library makes and checks the
// header. The payload is ours, on `node:crypto`, because the library's cipher is written in JavaScript: in
// bench/encryption.ts on Node 20 it takes three times our CPU to encrypt a megabyte, and nearly five times to decrypt
// one.

import { createCipheriv, createDecipheriv, hkdfSync, randomBytes } from "node:crypto";
import { KeyError } from "../base/errors.js";
import type { Keyring, KeySettings, OpenHeader } from "./age-keys.js";
import { ByteReader, damaged } from "./bytes.js";

const CIPHER = "chacha20-poly1305";
const NONCE_BYTES = 16;
const TAG_BYTES = 16;
const CHUNK_BYTES = 64 * 1024;

const MAGIC = Buffer.from("age-encryption.org/v1\n");
/** The header's last line: this, 43 characters of MAC, and a line end. */
const MAC_START = "\n--- ";
const MAC_LINE_BYTES = MAC_START.length + 44;
export const MAX_AGE_HEADER_BYTES = 64 * 1024;

export const NO_KEYS: Keyring = {
  recipients: [],
  newHeader: failWithoutKey,
  openHeader: failWithoutKey,
  openWithCurrent: failWithoutKey,
};

/** Kept for as long as its settings are: an identity file that is a pipe cannot be read again. */
const loadedKeyrings = new WeakMap<KeySettings, Promise<Keyring>>();

/** Reads the identity files once for these settings, since they may be pipes. A failure is tried again. */
export async function keyringOf(settings: KeySettings): Promise<Keyring> {
  if (!settings.ageIdentityFile && !settings.ageOldIdentityFile && !settings.ageRecipients?.length) return NO_KEYS;
  let keyring = loadedKeyrings.get(settings);
  if (!keyring) {
    // The age library is slow to load, so age-keys.ts is imported only here. Other files import only its types.
    keyring = import("./age-keys.js").then(({ loadKeys }) => loadKeys(settings));
    loadedKeyrings.set(settings, keyring);
    // The caller gets the error, and the next one reads the files again.
    keyring.catch(() => loadedKeyrings.delete(settings));
  }
  return keyring;
}

/** Reads no key until it meets an age header, so that a missing key keeps nobody from a plain archive. */
export function headerOpenerOf(settings: KeySettings): OpenHeader {
  return async (header) => (await keyringOf(settings)).openHeader(header);
}

async function failWithoutKey(): Promise<never> {
  throw new KeyError("it is encrypted, and no key is set", {
    hint: "Set COLDTHREAD_AGE_IDENTITY_FILE to the file that holds its age key.",
  });
}

/** Makes an age file, or returns the bytes as they are if there is no recipient. */
export async function encryptBytes(bytes: Buffer, keyring: Keyring): Promise<Buffer> {
  if (keyring.recipients.length === 0) return bytes;
  const chunks: Uint8Array[] = [];
  const encryption = new AgeWriter(await keyring.newHeader(), async (chunk) => void chunks.push(chunk));
  await encryption.write(bytes);
  await encryption.end();
  return Buffer.concat(chunks);
}

export async function decryptBytes(stored: Buffer, openHeader: OpenHeader): Promise<Buffer> {
  async function* whole(): AsyncGenerator<Buffer> {
    yield stored;
  }
  const chunks: Buffer[] = [];
  for await (const chunk of decryptStream(whole(), openHeader)) chunks.push(chunk);
  return Buffer.concat(chunks);
}

/** Decrypts an age file, and passes any other file through. Throws `KeyError` if no key opens it. */
export async function* decryptStream(
  stored: AsyncIterator<Buffer>,
  openHeader: OpenHeader,
): AsyncGenerator<Buffer, void, void> {
  const file = new ByteReader(stored, "the encrypted file");
  const start = await file.upTo(MAGIC.length);
  file.putBack(start);
  if (start.equals(MAGIC)) {
    yield* decryptPayload(file, await openHeader(await readAgeHeader(file)));
  } else {
    while (!(await file.atEnd())) yield await file.some(Number.POSITIVE_INFINITY);
  }
}

async function readAgeHeader(file: ByteReader): Promise<Buffer> {
  const start = await file.upTo(MAX_AGE_HEADER_BYTES);
  const macAt = start.indexOf(MAC_START);
  const end = macAt + MAC_LINE_BYTES;
  if (macAt < 0 || start[end - 1] !== 0x0a) throw damaged("the age header has no proper end");
  file.putBack(start.subarray(end));
  return start.subarray(0, end);
}

/** Decrypts what follows the header. No chunk is yielded before its tag has been checked. */
async function* decryptPayload(file: ByteReader, fileKey: Uint8Array): AsyncGenerator<Buffer, void, void> {
  const key = payloadKey(fileKey, await file.exactly(NONCE_BYTES));
  for (let index = 0, last = false; !last; index++) {
    const ciphertext = await file.upTo(CHUNK_BYTES + TAG_BYTES);
    last = await file.atEnd();
    // Only an empty file may end with an empty chunk.
    if (ciphertext.length < TAG_BYTES + (index > 0 ? 1 : 0)) throw damaged("the encrypted content is cut short");
    const decipher = createDecipheriv(CIPHER, key, chunkNonce(index, last), { authTagLength: TAG_BYTES });
    decipher.setAuthTag(ciphertext.subarray(-TAG_BYTES));
    const plain = decipher.update(ciphertext.subarray(0, -TAG_BYTES));
    try {
      decipher.final();
    } catch {
      throw damaged("the encrypted content was changed or cut short");
    }
    yield plain;
  }
}

/** Writes one age file. Its calls must not overlap. */
export class AgeWriter {
  private readonly key: Buffer;
  private readonly plain = Buffer.allocUnsafe(CHUNK_BYTES);
  private filled = 0;
  private index = 0;
  private ready: Uint8Array[];

  constructor(
    { header, fileKey }: { header: Uint8Array; fileKey: Uint8Array },
    private readonly sink: (chunk: Uint8Array) => Promise<void>,
  ) {
    const nonce = randomBytes(NONCE_BYTES);
    this.key = payloadKey(fileKey, nonce);
    this.ready = [header, nonce];
  }

  async write(bytes: Uint8Array): Promise<void> {
    for (let at = 0; at < bytes.length; ) {
      // A full chunk waits for one more byte, since it may prove to be the last.
      if (this.filled === CHUNK_BYTES) this.encryptChunk(false);
      const piece = bytes.subarray(at, at + CHUNK_BYTES - this.filled);
      this.plain.set(piece, this.filled);
      this.filled += piece.length;
      at += piece.length;
    }
    if (this.index > 0 && this.ready.length > 0) await this.flush();
  }

  end(): Promise<void> {
    this.encryptChunk(true);
    return this.flush();
  }

  private encryptChunk(last: boolean): void {
    const cipher = createCipheriv(CIPHER, this.key, chunkNonce(this.index++, last), { authTagLength: TAG_BYTES });
    this.ready.push(cipher.update(this.plain.subarray(0, this.filled)), cipher.final(), cipher.getAuthTag());
    this.filled = 0;
  }

  private flush(): Promise<void> {
    return this.sink(Buffer.concat(this.ready.splice(0)));
  }
}

function payloadKey(fileKey: Uint8Array, nonce: Buffer): Buffer {
  return Buffer.from(hkdfSync("sha256", fileKey, nonce, "payload", 32));
}

function chunkNonce(index: number, last: boolean): Buffer {
  const nonce = Buffer.alloc(12);
  nonce.writeUIntBE(index, 5, 6);
  nonce[11] = last ? 1 : 0;
  return nonce;
}
