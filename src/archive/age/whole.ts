import { decrypted } from "./decrypt.js";
import type { Keyring, OpenHeader } from "./keyring.js";
import { Encryption } from "./payload.js";

/** An age file, or the bytes as they are if there is no recipient. */
export async function seal(bytes: Buffer, keyring: Keyring): Promise<Buffer> {
  if (keyring.recipients.length === 0) return bytes;
  const chunks: Uint8Array[] = [];
  const encryption = new Encryption(await keyring.newHeader(), async (chunk) => void chunks.push(chunk));
  await encryption.write(bytes);
  await encryption.end();
  return Buffer.concat(chunks);
}

export async function open(stored: Buffer, openHeader: OpenHeader): Promise<Buffer> {
  async function* whole(): AsyncGenerator<Buffer> {
    yield stored;
  }
  const chunks: Buffer[] = [];
  for await (const chunk of decrypted(whole(), openHeader)) chunks.push(chunk);
  return Buffer.concat(chunks);
}
