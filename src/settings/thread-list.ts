import { createReadStream } from "node:fs";
import { UsageError } from "../base/errors.js";
import { decodeText, tooLarge, unreadable } from "./text-file.js";
import { parseThreadList } from "./thread-list-parser.js";
import { spelledOut } from "./wording.js";

export const MAX_LIST_BYTES = 50_000_000;

/** The ids in a plain list or a CSV, in order and each once; never none. `-` is standard input. */
export async function readThreadList(path: string): Promise<string[]> {
  if (path === "") throw new UsageError("--threads-from is empty", { hint: "Name a file, or - for standard input." });
  const name = path === "-" ? "standard input" : spelledOut(path);
  const chunks: Buffer[] = [];
  let length = 0;
  try {
    for await (const chunk of path === "-" ? process.stdin : createReadStream(path)) {
      chunks.push(chunk);
      length += chunk.length;
      if (length > MAX_LIST_BYTES) break;
    }
  } catch (error) {
    throw unreadable(name, error);
  }
  if (length > MAX_LIST_BYTES) throw tooLarge(name, MAX_LIST_BYTES, "Split the list, or remove its other columns.");
  return parseThreadList(decodeText(Buffer.concat(chunks), name), name);
}
