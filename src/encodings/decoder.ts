// Decodes the values that LangGraph stores, in any of its encodings, without running anything.
// The values are for people to read, so credentials in their metadata are masked. Archiving and restoring decode nothing.

import { createCipheriv, timingSafeEqual } from "node:crypto";
import { UsageError } from "../base/errors.js";
import { JsonReader } from "./json.js";
import { MsgpackReader } from "./msgpack.js";
import { DecodeFailure, MAX_ENCODED_BYTES, PartCache, type ValueReader } from "./reader.js";
import { bytesValue, unreadable, type Value } from "./value.js";

const AES_SUFFIX = "+aes";
const [NONCE_END, TAG_END] = [16, 32];

export function isEncrypted(type: string): boolean {
  return type.endsWith(AES_SUFFIX);
}

/** Decodes the values of one thread. What they have in common is decoded once and held once. */
export class Decoder {
  /** Roughly how many bytes of memory the decoded values hold together. */
  weight = 0;
  readonly #json = new PartCache();
  readonly #msgpack = new PartCache();

  /**
   * `type` and `bytes` are a row's `type` and `blob`. Bytes that cannot be read never throw: they come back as
   * `unreadable`. The result does not refer to `bytes`.
   */
  decode(type: string, bytes: Buffer, aesKey?: string): Value {
    if (bytes.length > MAX_ENCODED_BYTES) return unreadable("too-large", bytes);
    if (!isEncrypted(type)) return this.#decodePlain(type, bytes);
    if (!aesKey) return unreadable("encrypted", bytes);
    if (bytes.length < TAG_END) return unreadable("malformed", bytes);
    const plain = decryptEax(keyBytes(aesKey), {
      nonce: bytes.subarray(0, NONCE_END),
      tag: bytes.subarray(NONCE_END, TAG_END),
      ciphertext: bytes.subarray(TAG_END),
    });
    return plain ? this.#decodePlain(type.slice(0, -AES_SUFFIX.length), plain) : unreadable("wrong-key", bytes);
  }

  #decodePlain(type: string, bytes: Buffer): Value {
    switch (type) {
      case "json":
        return this.#read(new JsonReader(bytes, this.#json), bytes);
      case "msgpack":
        return this.#read(new MsgpackReader(bytes, this.#msgpack), bytes);
      case "bytes":
      case "bytearray":
        this.weight += Math.ceil((bytes.length * 4) / 3);
        return bytesValue(bytes);
      case "null":
        return null;
      case "empty":
        return { $type: "undefined" };
      case "pickle":
        return unreadable("pickle", bytes);
      default:
        return { ...unreadable("unknown-encoding", bytes), encoding: type.slice(0, 80) };
    }
  }

  #read(reader: ValueReader, bytes: Buffer): Value {
    try {
      return reader.read();
    } catch (error) {
      if (error instanceof DecodeFailure) return unreadable(error.reason, bytes);
      throw error;
    } finally {
      // Also after a failure: the parts read until then stay in the cache.
      this.weight += reader.weight;
    }
  }
}

function keyBytes(aesKey: string): Buffer {
  const key = Buffer.from(aesKey, "utf8");
  if ([16, 24, 32].includes(key.length)) return key;
  throw new UsageError(`The LangGraph AES key is ${key.length} bytes long, not 16, 24 or 32`, {
    hint: "Set COLDTHREAD_LANGGRAPH_AES_KEY to the same text as the application's LANGGRAPH_AES_KEY.",
  });
}

const AES_BLOCK_BYTES = 16;
const ZERO_BLOCK = Buffer.alloc(AES_BLOCK_BYTES);
const MAC_CHUNK_BYTES = 64 * 1024;

interface Ciphertext {
  nonce: Buffer;
  tag: Buffer;
  ciphertext: Buffer;
  header?: Buffer;
}

/**
 * EAX (Bellare, Rogaway and Wagner) is the mode of Python's encrypted serializer. OpenSSL lacks it, so this builds it
 * from CTR and CBC. Null if the tag does not match.
 */
export function decryptEax(
  key: Buffer,
  { nonce, tag, ciphertext, header = Buffer.alloc(0) }: Ciphertext,
): Buffer | null {
  const counter = omac(key, 0, nonce);
  const expected = xor(xor(counter, omac(key, 1, header)), omac(key, 2, ciphertext));
  if (tag.length !== AES_BLOCK_BYTES || !timingSafeEqual(tag, expected)) return null;
  return createCipheriv(`aes-${key.length * 8}-ctr`, key, counter).update(ciphertext);
}

/** The CMAC of one block that holds `domain`, followed by the data. */
function omac(key: Buffer, domain: number, data: Buffer): Buffer {
  const cbc = (): ReturnType<typeof createCipheriv> => createCipheriv(`aes-${key.length * 8}-cbc`, key, ZERO_BLOCK);
  const wholeBlockMask = doubleBlock(cbc().update(ZERO_BLOCK));
  const prefix = Buffer.alloc(AES_BLOCK_BYTES);
  prefix[AES_BLOCK_BYTES - 1] = domain;
  const mac = cbc();
  if (data.length === 0) return mac.update(xor(prefix, wholeBlockMask));

  const lastAt = Math.floor((data.length - 1) / AES_BLOCK_BYTES) * AES_BLOCK_BYTES;
  mac.update(prefix);
  for (let at = 0; at < lastAt; at += MAC_CHUNK_BYTES)
    mac.update(data.subarray(at, Math.min(at + MAC_CHUNK_BYTES, lastAt)));
  const last = Buffer.alloc(AES_BLOCK_BYTES);
  const filled = data.copy(last, 0, lastAt);
  if (filled === AES_BLOCK_BYTES) return mac.update(xor(last, wholeBlockMask));
  last[filled] = 0x80;
  return mac.update(xor(last, doubleBlock(wholeBlockMask)));
}

/** Multiplies by two in GF(2^128). */
function doubleBlock(block: Buffer): Buffer {
  const carry = (block.readUInt8(0) >> 7) * 0x87;
  return Buffer.from(
    block.map((byte, at) => (byte << 1) ^ (at < AES_BLOCK_BYTES - 1 ? block.readUInt8(at + 1) >> 7 : carry)),
  );
}

function xor(a: Buffer, b: Buffer): Buffer {
  return Buffer.from(a.map((byte, at) => byte ^ b.readUInt8(at)));
}
