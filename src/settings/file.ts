import { closeSync, lstatSync, openSync, readSync } from "node:fs";
import { resolve } from "node:path";
import { UsageError } from "../base/errors.js";
import { decodeText, tooLarge, unreadable } from "./text-file.js";
import { spelledOut } from "./wording.js";
import { isSection, parseYaml, type YamlFile } from "./yaml.js";

const MAX_SETTINGS_BYTES = 1_000_000;
const USUAL_NAMES = ["coldthread.yaml", "coldthread.yml"];

export interface SettingsFile extends YamlFile {
  data: Record<string, unknown>;
  /** As the user gave it, for messages. */
  name: string;
  path: string;
}

/** The file named, which must exist, or else the usual one if there is one. */
export function readSettingsFile(named: string | undefined, cwd: string): SettingsFile | undefined {
  if (named === "") throw new UsageError("--config is empty", { hint: "Name a file, or leave the flag out." });
  const given = named ?? findUsualFile(cwd);
  if (given === undefined) return undefined;

  const name = spelledOut(given);
  const path = resolve(cwd, given);
  const bytes = readStart(path, name, MAX_SETTINGS_BYTES + 1);
  if (bytes.length > MAX_SETTINGS_BYTES)
    throw tooLarge(name, MAX_SETTINGS_BYTES, "Check that it is the settings file.");
  const { data, lineOf } = parseYaml(decodeText(bytes, name), name);
  if (data !== null && !isSection(data)) {
    throw new UsageError(`${name}:1: the file does not hold keys and values`, {
      hint: 'Write each setting as "key: value", with a space after the colon.',
    });
  }
  return { name, path, data: data ?? {}, lineOf };
}

function findUsualFile(cwd: string): string | undefined {
  const found = USUAL_NAMES.filter((name) => {
    try {
      // A broken link counts: falling back to the default policy in silence would be worse than failing.
      return lstatSync(resolve(cwd, name), { throwIfNoEntry: false }) !== undefined;
    } catch (error) {
      throw unreadable(name, error);
    }
  });
  if (found.length > 1) {
    throw new UsageError(`Both ${found.join(" and ")} exist`, { hint: "Remove one, or choose with --config." });
  }
  return found[0];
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
