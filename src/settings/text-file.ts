import { isUtf8 } from "node:buffer";
import { UsageError } from "../base/errors.js";
import { formatSize } from "./size.js";

const SAVE_AS_UTF8 = 'Save it as UTF-8 text; in a spreadsheet, as "CSV UTF-8".';

const SIGNATURES: [hex: string, kind: string][] = [
  ["504b0304", "a workbook (.xlsx, .ods) or another zip file"],
  ["d0cf11e0", "an Office file (.xls, .doc)"],
  ["1f8b", "a gzip file"],
  ["7b5c727466", "rich text (.rtf)"],
  ["fffe0000", "UTF-32"],
  ["0000feff", "UTF-32"],
];

const READ_FAILURES: Record<string, string> = {
  ENOENT: "there is no such file",
  ENOTDIR: "there is no such file",
  EISDIR: "it is a folder",
  EACCES: "permission is denied",
};

/** The text of a file saved as UTF-8 or UTF-16, without its byte order mark and with `\n` ending each line. */
export function decodeText(bytes: Buffer, name: string): string {
  const start = bytes.toString("hex", 0, 8);
  const kind = SIGNATURES.find(([hex]) => start.startsWith(hex))?.[1];
  if (kind) throw new UsageError(`${name} is ${kind}, not plain UTF-8 or UTF-16 text`, { hint: SAVE_AS_UTF8 });

  const encoding = detectEncoding(bytes);
  const text = new TextDecoder(encoding).decode(bytes).replace(/\r\n?/g, "\n");
  const malformed = encoding === "utf-8" ? !isUtf8(bytes) : text.includes("\ufffd");
  if (malformed || text.includes("\0")) {
    const line = lineAt(text, text.indexOf(malformed ? "\ufffd" : "\0"));
    const cause = malformed ? `is not ${encoding.toUpperCase()}, and its encoding cannot be told` : "holds a NUL byte";
    throw new UsageError(`${name}:${line}: the text ${cause}`, { hint: SAVE_AS_UTF8 });
  }
  const fence = text.search(/^```\w*$/m);
  if (fence >= 0) {
    throw new UsageError(`${name}:${lineAt(text, fence)}: the line is a Markdown code fence`, { hint: "Remove it." });
  }
  return text;
}

/** Without a mark, UTF-16 shows in the zero halves of its ASCII characters and line ends. */
function detectEncoding(bytes: Buffer): "utf-8" | "utf-16le" | "utf-16be" {
  if (bytes[0] === 0xff && bytes[1] === 0xfe) return "utf-16le";
  if (bytes[0] === 0xfe && bytes[1] === 0xff) return "utf-16be";
  const sample = bytes.subarray(0, 4096);
  const zeros = (parity: number): number => sample.filter((byte, at) => byte === 0 && at % 2 === parity).length;
  const lean = zeros(1) - zeros(0);
  if (Math.abs(lean) <= sample.length / 4) return "utf-8";
  return lean > 0 ? "utf-16le" : "utf-16be";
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
