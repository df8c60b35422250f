import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { expect, onTestFinished } from "vitest";
import { toProblem, UsageError } from "../../src/base/errors.js";

export function folderWith(files: Record<string, string | Buffer>) {
  const folder = mkdtempSync(join(tmpdir(), "coldthread-settings-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  return folder;
}

/** The line that a user would see. Fails unless the call is refused as bad usage, in one line with a next step. */
export async function refusal(call: () => unknown) {
  const error = await Promise.resolve()
    .then(call)
    .catch((thrown) => thrown);
  expect(error).toBeInstanceOf(UsageError);
  expect(error.hint).toBeTruthy();
  const { message } = toProblem(error);
  expect(message).not.toMatch(/\p{Cc}/u);
  return message;
}

export const savedAs: [string, (text: string) => Buffer][] = [
  ["UTF-8", (text) => Buffer.from(text)],
  ["a BOM and CRLF", (text) => Buffer.from(`\ufeff${text.replaceAll("\n", "\r\n")}`)],
  ["CR", (text) => Buffer.from(text.replaceAll("\n", "\r"))],
  ["UTF-16LE", (text) => Buffer.from(`\ufeff${text}`, "utf16le")],
  ["UTF-16BE", (text) => Buffer.from(`\ufeff${text}`, "utf16le").swap16()],
];

/** Nothing in these says what they are, so they are refused and never guessed at. */
export const savedUnreadably: [string, (text: string) => Buffer][] = [
  ["Windows-1252", (text) => Buffer.from(text, "latin1")],
  ["UTF-16LE without a BOM", (text) => Buffer.from(text, "utf16le")],
  ["UTF-16BE without a BOM", (text) => Buffer.from(text, "utf16le").swap16()],
  ["UTF-32", (text) => Buffer.from(Uint32Array.from(`\ufeff${text}`, (char) => char.charCodeAt(0)).buffer)],
  ["gzip", (text) => gzipSync(text)],
];
