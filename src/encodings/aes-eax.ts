import { createCipheriv, timingSafeEqual } from "node:crypto";

const BLOCK = 16;
const ZEROS = Buffer.alloc(BLOCK);
const CHUNK = 64 * 1024;

export interface Sealed {
  nonce: Buffer;
  tag: Buffer;
  ciphertext: Buffer;
  header?: Buffer;
}

/** EAX (Bellare, Rogaway and Wagner), which OpenSSL lacks, from its CTR and CBC. Null if the tag does not match. */
export function openEax(key: Buffer, { nonce, tag, ciphertext, header = Buffer.alloc(0) }: Sealed): Buffer | null {
  const counter = omac(key, 0, nonce);
  const expected = xor(xor(counter, omac(key, 1, header)), omac(key, 2, ciphertext));
  if (tag.length !== BLOCK || !timingSafeEqual(tag, expected)) return null;
  return createCipheriv(`aes-${key.length * 8}-ctr`, key, counter).update(ciphertext);
}

/** The CMAC of one block that holds `domain`, followed by the data. */
function omac(key: Buffer, domain: number, data: Buffer): Buffer {
  const cbc = (): ReturnType<typeof createCipheriv> => createCipheriv(`aes-${key.length * 8}-cbc`, key, ZEROS);
  const wholeBlockMask = double(cbc().update(ZEROS));
  const prefix = Buffer.alloc(BLOCK);
  prefix[BLOCK - 1] = domain;
  const mac = cbc();
  if (data.length === 0) return mac.update(xor(prefix, wholeBlockMask));

  const lastAt = Math.floor((data.length - 1) / BLOCK) * BLOCK;
  mac.update(prefix);
  for (let at = 0; at < lastAt; at += CHUNK) mac.update(data.subarray(at, Math.min(at + CHUNK, lastAt)));
  const last = Buffer.alloc(BLOCK);
  const filled = data.copy(last, 0, lastAt);
  if (filled === BLOCK) return mac.update(xor(last, wholeBlockMask));
  last[filled] = 0x80;
  return mac.update(xor(last, double(wholeBlockMask)));
}

/** Multiplies by two in GF(2^128). */
function double(block: Buffer): Buffer {
  const carry = (block.readUInt8(0) >> 7) * 0x87;
  return Buffer.from(block.map((byte, at) => (byte << 1) ^ (at < BLOCK - 1 ? block.readUInt8(at + 1) >> 7 : carry)));
}

function xor(a: Buffer, b: Buffer): Buffer {
  return Buffer.from(a.map((byte, at) => byte ^ b.readUInt8(at)));
}
