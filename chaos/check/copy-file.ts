import { createHash } from "node:crypto";

const SIGNATURE = Buffer.from("PGCOPY\n\xff\r\n\0", "latin1");

/**
 * The digest of each row in a binary COPY file, equal to Postgres's `sha256(record_send(row))`. That form differs from
 * COPY's only by a wider field count and each field's type.
 */
export function rowDigests(file: Buffer, types: number[]): string[] {
  if (!file.subarray(0, SIGNATURE.length).equals(SIGNATURE)) throw new Error("a member is not a binary COPY file");
  const digests: string[] = [];
  let at = 19 + file.readInt32BE(15);
  while (file.readInt16BE(at) !== -1) {
    if (file.readInt16BE(at) !== types.length) throw new Error("a row has the wrong number of fields");
    at += 2;
    const hash = createHash("sha256").update(int32(types.length));
    for (const type of types) {
      const end = at + 4 + Math.max(file.readInt32BE(at), 0);
      hash.update(int32(type)).update(file.subarray(at, end));
      at = end;
    }
    digests.push(hash.digest("hex"));
  }
  if (at + 2 !== file.length) throw new Error("a COPY file goes on after its end");
  return digests;
}

function int32(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return bytes;
}
