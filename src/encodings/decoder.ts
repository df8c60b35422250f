import { UsageError } from "../base/errors.js";
import { openEax } from "./aes-eax.js";
import { JsonReader } from "./json.js";
import { MsgpackReader } from "./msgpack.js";
import type { Reader } from "./reader.js";
import { DecodeFailure, MAX_ENCODED_BYTES, Pool } from "./reader.js";
import { bytesValue, unreadable, type Value } from "./value.js";

const AES = "+aes";
const [NONCE_END, TAG_END] = [16, 32];

export function isEncrypted(type: string): boolean {
  return type.endsWith(AES);
}

/** Decodes the values of one thread. What they have in common is decoded once and held once. */
export class Decoder {
  /** Roughly how many bytes of memory the decoded values hold together. */
  weight = 0;
  readonly #json = new Pool();
  readonly #msgpack = new Pool();

  /**
   * `type` and `bytes` are a row's `type` and `blob`. Nothing is executed, and nothing is thrown for the bytes' sake:
   * what cannot be read comes back as `unreadable`. The result does not refer to `bytes`.
   */
  decode(type: string, bytes: Buffer, aesKey?: string): Value {
    if (bytes.length > MAX_ENCODED_BYTES) return unreadable("too-large", bytes);
    if (!isEncrypted(type)) return this.#decodePlain(type, bytes);
    if (!aesKey) return unreadable("encrypted", bytes);
    if (bytes.length < TAG_END) return unreadable("malformed", bytes);
    const plain = openEax(keyBytes(aesKey), {
      nonce: bytes.subarray(0, NONCE_END),
      tag: bytes.subarray(NONCE_END, TAG_END),
      ciphertext: bytes.subarray(TAG_END),
    });
    return plain ? this.#decodePlain(type.slice(0, -AES.length), plain) : unreadable("wrong-key", bytes);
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
        return unreadable(type.includes("+") ? "encrypted" : "unknown-encoding", bytes);
    }
  }

  #read(reader: Reader, bytes: Buffer): Value {
    try {
      return reader.read();
    } catch (error) {
      if (error instanceof DecodeFailure) return unreadable(error.reason, bytes);
      throw error;
    } finally {
      // Also after a failure: the parts read until then stay in the pool.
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
