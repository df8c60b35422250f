import { createHash, createPublicKey, type KeyObject, sign } from "node:crypto";
import { SIGNATURE, SIGNER, SUMS } from "./layout.js";
import type { BundleSink } from "./sink.js";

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
    if (signingKey) await this.addWhole(SIGNER, createPublicKey(signingKey).export({ type: "spki", format: "pem" }));
    const sums = Buffer.from(this.sums.join(""));
    if (signingKey) await this.addWhole(SIGNATURE, sign(null, sums, signingKey));
    return this.addWhole(SUMS, sums);
  }
}
