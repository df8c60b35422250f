import {
  createCipheriv,
  createDecipheriv,
  createPrivateKey,
  createPublicKey,
  diffieHellman,
  generateKeyPairSync,
  hkdfSync,
  type KeyObject,
} from "node:crypto";
import { base64nopad, bech32 } from "@scure/base";
import { type Identity, type Recipient, Stanza } from "age-encryption";

// age's X25519 stanza, on keys that are imported once. The library imports them at each use, which costs more than
// all the rest of archiving a small thread.
const CIPHER = "chacha20-poly1305";
const ZERO_NONCE = Buffer.alloc(12);
const TAG = { authTagLength: 16 };
const PKCS8_PREFIX = Buffer.from("302e020100300506032b656e04220420", "hex");
const BASE_POINT = publicKeyOf(Buffer.alloc(32).fill(9, 0, 1));

function publicKeyOf(bytes: Uint8Array): KeyObject {
  return createPublicKey({
    format: "jwk",
    key: { kty: "OKP", crv: "X25519", x: Buffer.from(bytes).toString("base64url") },
  });
}

function wrappingKey(secret: Buffer, share: Uint8Array, recipient: Uint8Array): Buffer {
  return Buffer.from(hkdfSync("sha256", secret, Buffer.concat([share, recipient]), "age-encryption.org/v1/X25519", 32));
}

/** Other kinds of key are returned as they are, for the library. `text` has been checked. */
export function recipientOf(text: string): Recipient | string {
  if (text.lastIndexOf("1") !== "age".length) return text;
  const recipient = bech32.decodeToBytes(text).bytes;
  const publicKey = publicKeyOf(recipient);
  return {
    wrapFileKey(fileKey) {
      const { privateKey } = generateKeyPairSync("x25519");
      const share = diffieHellman({ privateKey, publicKey: BASE_POINT });
      const key = wrappingKey(diffieHellman({ privateKey, publicKey }), share, recipient);
      const cipher = createCipheriv(CIPHER, key, ZERO_NONCE, TAG);
      const body = Buffer.concat([cipher.update(fileKey), cipher.final(), cipher.getAuthTag()]);
      return [new Stanza(["X25519", base64nopad.encode(share)], body)];
    },
  };
}

/** Likewise. */
export function identityOf(text: string): Identity | string {
  if (!text.startsWith("AGE-SECRET-KEY-1")) return text;
  const pkcs8 = Buffer.concat([PKCS8_PREFIX, bech32.decodeToBytes(text).bytes]);
  const privateKey = createPrivateKey({ format: "der", type: "pkcs8", key: pkcs8 });
  const recipient = diffieHellman({ privateKey, publicKey: BASE_POINT });
  return {
    unwrapFileKey(stanzas) {
      for (const { args, body } of stanzas) {
        if (args[0] !== "X25519") continue;
        const share = base64nopad.decode(args[1] ?? "");
        if (args.length !== 2 || share.length !== 32 || body.length !== 32) throw new Error("invalid X25519 stanza");
        const key = wrappingKey(diffieHellman({ privateKey, publicKey: publicKeyOf(share) }), share, recipient);
        const decipher = createDecipheriv(CIPHER, key, ZERO_NONCE, TAG).setAuthTag(body.subarray(16));
        try {
          return Buffer.concat([decipher.update(body.subarray(0, 16)), decipher.final()]);
        } catch {
          // It is another recipient's.
        }
      }
      return null;
    },
  };
}
