// The little of ustar that an archive uses. It is ours because the reader must refuse what a tar library accepts: any
// member but the expected one, extended headers, and bytes hidden in the padding or after the end.

import type { ByteReader } from "./bytes.js";
import { damaged } from "./bytes.js";

const BLOCK = 512;
const ZEROS = Buffer.alloc(2 * BLOCK);
/** The `tar` command fills its last record of 20 blocks with zeros. */
const MAX_FILLER_BLOCKS = 19;

/** Offsets in a ustar header. */
const MODE = 100;
const SIZE = 124;
const CHECKSUM = 148;
const TYPE = 156;
const MAGIC = 257;
const PREFIX = 345;

/** A plain file that only its owner reads, with no owner and no time. */
const TEMPLATE = Buffer.alloc(BLOCK);
TEMPLATE.write(["0000600", "0000000", "0000000", "00000000000", "00000000000"].join("\0"), MODE);
TEMPLATE.write("0", TYPE);
TEMPLATE.write("ustar\u000000", MAGIC);

export const TAR_END: Buffer = ZEROS;

interface TarEntry {
  name: string;
  size: number;
}

export function tarHeader({ name, size }: TarEntry): Buffer {
  const block = Buffer.from(TEMPLATE);
  block.write(name, 0, "latin1");
  block.write(size.toString(8).padStart(11, "0"), SIZE, "latin1");
  block.write(`${checksumOf(block).toString(8).padStart(6, "0")}\0 `, CHECKSUM, "latin1");
  return block;
}

export function tarPadding(size: number): Buffer {
  return ZEROS.subarray(0, -size & (BLOCK - 1));
}

/** Reads the header of the member that must come next, and returns the size that it declares. */
export async function readTarHeader(tar: ByteReader, name: string): Promise<number> {
  const block = await tar.exactly(BLOCK);
  if (block[0] === 0) throw damaged(`${name} is missing`);
  const size = octal(block, SIZE, 12);
  if (block.toString("latin1", MAGIC, MAGIC + 5) !== "ustar" || octal(block, CHECKSUM, 8) !== checksumOf(block)) {
    throw damaged(`the tar header of ${name} is broken`);
  }
  if (block.toString("latin1", 0, name.length + 1) !== `${name}\0` || block[PREFIX] !== 0) {
    throw damaged(`another member stands where ${name} belongs`);
  }
  if (block[TYPE] !== TEMPLATE[TYPE] || size === null) throw damaged(`${name} is not a plain file`);
  return size;
}

export async function readTarPadding(tar: ByteReader, { name, size }: TarEntry): Promise<void> {
  const padding = tarPadding(size);
  if (!padding.equals(await tar.exactly(padding.length))) throw damaged(`bytes are hidden after ${name}`);
}

/** Reads to the very end of the stream. */
export async function readTarEnd(tar: ByteReader): Promise<void> {
  let clean = TAR_END.equals(await tar.exactly(TAR_END.length));
  for (let blocks = 0; clean && !(await tar.atEnd()); blocks++) {
    clean = blocks < MAX_FILLER_BLOCKS && ZEROS.subarray(BLOCK).equals(await tar.exactly(BLOCK));
  }
  if (!clean) throw damaged("the tar file goes on after its manifest");
}

/** The sum of the bytes, with spaces in place of the checksum itself. */
function checksumOf(block: Buffer): number {
  let sum = 0;
  for (let at = 0; at < BLOCK; at++) sum += block[at] as number;
  for (let at = CHECKSUM; at < TYPE; at++) sum += 0x20 - (block[at] as number);
  return sum;
}

function octal(block: Buffer, at: number, width: number): number | null {
  const text = block.toString("latin1", at, at + width);
  return /^[0-7]+[\0 ]*$/.test(text) ? Number.parseInt(text, 8) : null;
}
