import { ByteReader } from "../byte-reader.js";
import { damaged } from "../faults.js";
import type { OpenHeader } from "./keyring.js";
import { decryptPayload } from "./payload.js";

const MAGIC = Buffer.from("age-encryption.org/v1\n");
/** The header's last line: this, 43 characters of MAC, and a line end. */
const MAC_START = "\n--- ";
const MAC_LINE_BYTES = MAC_START.length + 44;
export const MAX_AGE_HEADER_BYTES = 64 * 1024;

/** The content of an age file, or anything else as it is. Throws `KeyError` if no key opens it. */
export async function* decrypted(
  stored: AsyncIterator<Buffer>,
  openHeader: OpenHeader,
): AsyncGenerator<Buffer, void, void> {
  const file = new ByteReader(stored, "the encrypted file");
  const start = await file.upTo(MAGIC.length);
  file.putBack(start);
  if (start.equals(MAGIC)) {
    yield* decryptPayload(file, await openHeader(await readHeader(file)));
  } else {
    while (!(await file.atEnd())) yield await file.some(Number.POSITIVE_INFINITY);
  }
}

async function readHeader(file: ByteReader): Promise<Buffer> {
  const start = await file.upTo(MAX_AGE_HEADER_BYTES);
  const macAt = start.indexOf(MAC_START);
  const end = macAt + MAC_LINE_BYTES;
  if (macAt < 0 || start[end - 1] !== 0x0a) throw damaged("the age header has no proper end");
  file.putBack(start.subarray(end));
  return start.subarray(0, end);
}
