import type { ErrorCode, ParsedNode } from "yaml";
import { UsageError } from "../base/errors.js";
import { formatPath, isSection, type KeyPath } from "./key-path.js";
import { yamlLibrary } from "./yaml-library.js";
import { MAX_DEPTH, screenYaml, TOO_DEEP } from "./yaml-screen.js";

export interface YamlFile {
  /** Numbers are left as they were typed, so that the tenant `007` stays `007`. */
  data: unknown;
  /** The line of the key, or of the nearest key above it that the file has. */
  lineOf(path: KeyPath): number;
}

const MAX_VALUES = 200_000;
const QUOTE_IT = 'Put straight quotes around a value that starts with a symbol or holds ": ".';

// The parser's own messages may quote the line, and the line may hold a password.
const SYNTAX_ERRORS: Partial<Record<ErrorCode, [cause: string, hint: string]>> = {
  TAB_AS_INDENT: ["a tab is used to indent", "Indent with spaces."],
  BAD_INDENT: ["the indentation is uneven, or a bracket is not closed", "Line up the keys of a section."],
  MULTIPLE_DOCS: ["a second YAML document starts", "Remove the --- line."],
  BAD_DQ_ESCAPE: ["a backslash in double quotes starts no known escape", "Use single quotes."],
  MISSING_CHAR: ["a quote, colon, comma, dash or space is missing", "Check this line and the one above."],
  BAD_ALIAS: ["a value starts with * or &", QUOTE_IT],
  TAG_RESOLVE_FAILED: ["a value starts with !", QUOTE_IT],
  RESOURCE_EXHAUSTION: TOO_DEEP,
};

export function parseYaml(text: string, name: string): YamlFile {
  const { isAlias, isMap, isScalar, LineCounter, parseDocument } = yamlLibrary();
  screenYaml(text, name);
  const counter = new LineCounter();
  const document = parseDocument(text, {
    lineCounter: counter,
    prettyErrors: false,
    uniqueKeys: false,
    schema: "core",
    resolveKnownTags: false,
  });
  const refuse = (offset: number, cause: string, hint: string): never => {
    throw new UsageError(`${name}:${counter.linePos(offset).line}: ${cause}`, { hint });
  };
  const problem = document.errors[0] ?? document.warnings[0];
  if (problem) {
    const hint = `Check the indentation, and that each key is followed by a colon and a space. ${QUOTE_IT}`;
    refuse(problem.pos[0], ...(SYNTAX_ERRORS[problem.code] ?? ["this is not valid YAML", hint]));
  }

  const offsets = new Map<string, number>();
  const anchors = new Map<string, { value: unknown; size: number }>();
  let values = 0;

  function read(node: ParsedNode | null, path: KeyPath): unknown {
    if (!node) return null;
    const [offset] = node.range;
    if (path.length > MAX_DEPTH) refuse(offset, ...TOO_DEEP);
    const before = values;
    const value = convert(node, path);
    if (++values > MAX_VALUES) {
      refuse(offset, `with its aliases expanded the file has over ${MAX_VALUES} values`, "Use fewer aliases.");
    }
    if (node.anchor) anchors.set(node.anchor, { value, size: values - before });
    return value;
  }

  function convert(node: ParsedNode, path: KeyPath): unknown {
    if (isScalar(node)) return node.value === null || typeof node.value === "boolean" ? node.value : node.source;
    if (isAlias(node)) {
      const target =
        anchors.get(node.source) ?? refuse(node.range[0], "a value starts with * but is no alias", QUOTE_IT);
      values += target.size;
      return target.value;
    }
    if (!isMap(node)) {
      return node.items.map((item, index) => {
        offsets.set(JSON.stringify([...path, index]), item.range?.[0] ?? node.range[0]);
        return read(item, [...path, index]);
      });
    }
    const entries = new Map<string, unknown>();
    for (const { key, value } of node.items) {
      const word = isScalar(key) ? key.source : refuse(node.range[0], "a key is not plain text", QUOTE_IT);
      const inner = [...path, word];
      if (entries.has(word)) refuse(key.range[0], `${formatPath(inner)} is set twice`, "Keep one of the two.");
      if (word === "__proto__") refuse(key.range[0], "__proto__ cannot be a key", "Remove it.");
      offsets.set(JSON.stringify(inner), key.range[0]);
      entries.set(word, read(value, inner));
    }
    const merged = entries.has("<<") ? [entries.get("<<")].flat() : [];
    if (!merged.every(isSection)) refuse(node.range[0], "<< must name a section", "Write it as <<: *name.");
    entries.delete("<<");
    return Object.fromEntries([...merged.reverse().flatMap((section) => Object.entries(section ?? {})), ...entries]);
  }

  function lineOf(path: KeyPath): number {
    const offset = offsets.get(JSON.stringify(path));
    if (offset !== undefined) return counter.linePos(offset).line;
    return path.length > 0 ? lineOf(path.slice(0, -1)) : 1;
  }

  return { data: read(document.contents, []), lineOf };
}
