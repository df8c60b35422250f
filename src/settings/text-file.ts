import { isUtf8 } from "node:buffer";
import { closeSync, openSync, readSync } from "node:fs";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import { UsageError } from "../base/errors.js";
import { formatSize } from "./units.js";

const READ_FAILURES: Record<string, string> = {
  ENOENT: "there is no such file",
  ENOTDIR: "there is no such file",
  EISDIR: "it is a folder",
  EACCES: "permission is denied",
};

/** The text of a file in UTF-8, or in UTF-16 with a byte order mark, with `\n` ending each line. */
export function decodeText(bytes: Buffer, name: string): string {
  const text = legacyHookDecode(bytes).replace(/\r\n?/g, "\n");
  const refuse = (offset: number, cause: string, hint: string): void => {
    if (offset >= 0) throw new UsageError(`${name}:${lineAt(text, offset)}: ${cause}`, { hint });
  };
  refuse(
    // The decoder puts U+FFFD for bytes that it cannot read, and a thread id must not change unseen.
    text.search(isUtf8(bytes) ? /\0/ : /[\0\ufffd]/),
    "the file is not text in UTF-8, or in UTF-16 with a byte order mark: the line has a NUL or an unreadable byte",
    'Save it as UTF-8 text; a workbook (.xlsx), as "CSV UTF-8".',
  );
  refuse(text.search(/^```\w*$/m), "the line is a Markdown code fence", "Remove it.");
  return text;
}

export function lineAt(text: string, offset: number): number {
  let line = 1;
  for (let at = text.indexOf("\n"); at >= 0 && at < offset; at = text.indexOf("\n", at + 1)) line++;
  return line;
}

export function tooLarge(name: string, limit: number, hint: string): UsageError {
  return new UsageError(`${name} is larger than the limit of ${formatSize(limit)}`, { hint });
}

export function unreadable(name: string, cause: unknown): UsageError {
  const code = (cause as NodeJS.ErrnoException).code ?? "unknown error";
  return new UsageError(`Cannot read ${name}: ${READ_FAILURES[code] ?? code}`, {
    hint: "Check the path, and that this user may read it.",
    cause,
  });
}

/** Reads instead of asking for the size, which a pipe does not have. */
export function readStart(path: string, name: string, limit: number): Buffer {
  let file: number | undefined;
  try {
    file = openSync(path, "r");
    const bytes = Buffer.alloc(limit);
    let length = 0;
    for (let read = -1; read !== 0 && length < limit; length += read) {
      read = readSync(file, bytes, length, limit - length, null);
    }
    return bytes.subarray(0, length);
  } catch (error) {
    throw unreadable(name, error);
  } finally {
    if (file !== undefined) closeSync(file);
  }
}
