import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const MODULES = fileURLToPath(new URL("../node_modules", import.meta.url));
const PHRASE = 6;
const WORD = /^[A-Za-z][a-z']*[,.;:]?$/;

/** Real English that does not repeat: each line of the dependencies' docs that shares no phrase with an earlier one. */
export function dependencyProse(): string {
  const lines: string[] = [];
  const seen = new Set<string>();
  const files = readdirSync(MODULES, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile() && /\.(md|d\.ts)$/.test(entry.name))
    .map((entry) => join(entry.parentPath, entry.name));
  for (const file of files.sort()) {
    for (const line of readFileSync(file, "utf8").split("\n")) {
      const words = line.replace(/^[\s*/#>-]+|<\/?\w+>/g, "").split(/\s+/);
      if (words.length >= PHRASE && words.filter((word) => WORD.test(word)).length > 0.7 * words.length) {
        const phrases = words.slice(PHRASE - 1).map((_, at) => words.slice(at, at + PHRASE).join(" "));
        if (!phrases.some((phrase) => seen.has(phrase))) lines.push(words.join(" "));
        for (const phrase of phrases) seen.add(phrase);
      }
    }
  }
  return lines.join("\n");
}
