import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { generateX25519Identity, identityToRecipient } from "age-encryption";
import { temporaryFolder } from "./stores.js";

export function fileHolding(content: string | Uint8Array) {
  const file = join(temporaryFolder(), "key.txt");
  writeFileSync(file, content, { mode: 0o600 });
  return file;
}

/** A new key, in a file like those of `age-keygen`. */
export async function newKey(generate = generateX25519Identity) {
  const identity = await generate();
  const recipient = await identityToRecipient(identity);
  const text = `# created: 2026-01-01T00:00:00Z\n# public key: ${recipient}\n${identity}\n`;
  return { identity, recipient, text, file: fileHolding(text) };
}
