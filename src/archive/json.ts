import { isUtf8 } from "node:buffer";

/** Undefined for anything but JSON in UTF-8. The parser's own error would quote the text. */
export function parseJson(bytes: Buffer): unknown {
  try {
    return isUtf8(bytes) ? JSON.parse(bytes.toString()) : undefined;
  } catch {
    return undefined;
  }
}

/** Undefined for a value that is nested too deeply to write. */
export function jsonText(value: unknown): string | undefined {
  try {
    return JSON.stringify(value);
  } catch {
    return undefined;
  }
}
