import { createRequire } from "node:module";
import type { CST, Document, ErrorCode, Node, YAMLMap } from "yaml";
import { UsageError } from "../base/errors.js";
import { lineAt } from "./text-file.js";
import { spelledOut } from "./wording.js";

export interface YamlFile {
  /** Numbers are left as they were typed, so that the tenant `007` stays `007`. */
  data: unknown;
  /** The line of the key, or of the nearest key above it that the file has. */
  lineOf(path: KeyPath): number;
}

/** Throws a `UsageError` about the line that holds this offset. */
type Refuse = (offset: number, cause: string, hint: string) => never;

const MAX_DEPTH = 20;
const MAX_VALUES = 200_000;

const OPTIONS = {
  schema: "failsafe",
  customTags: ["null" as const, "bool" as const],
  resolveKnownTags: false,
  merge: true,
  stringKeys: true,
  // See `expandAliases`.
  uniqueKeys: false,
};

const QUOTE_IT = 'Put straight quotes around a value that starts with a symbol or holds ": ".';

// The parser's own messages may quote the line, and the line may hold a password.
const SYNTAX_ERRORS: Partial<Record<ErrorCode, [cause: string, hint: string]>> = {
  TAB_AS_INDENT: ["a tab is used to indent", "Indent with spaces."],
  BAD_INDENT: ["the indentation is uneven, or a bracket is not closed", "Line up the keys of a section."],
  BAD_DQ_ESCAPE: ["a backslash in double quotes starts no known escape", "Use single quotes."],
  MISSING_CHAR: ["a quote, colon, comma, dash or space is missing", "Check this line and the one above."],
  BAD_ALIAS: ["a value starts with * or &", QUOTE_IT],
  TAG_RESOLVE_FAILED: ["a value starts with !", QUOTE_IT],
  NON_STRING_KEY: ["a key is not plain text", QUOTE_IT],
};

/**
 * What comes with text pasted from a page or a word processor. It parses, but as something else. Joiners belong in
 * emoji and in some scripts, so they pass after a character that is not ASCII.
 */
const PASTED_CHARACTER = /^[“”„‘’‚«»]|(?! |(?<=\P{ASCII})\p{Join_Control})[\p{Zs}\p{Cf}]/u;

/** Loaded at its first use: it is seventy files, and many runs have no settings file. */
const yaml = (): typeof import("yaml") => createRequire(import.meta.url)("yaml");

/** `name` names the file in errors. */
export function parseYaml(text: string, name: string): YamlFile {
  const refuse: Refuse = (offset, cause, hint) => {
    throw new UsageError(`${name}:${lineAt(text, offset)}: ${cause}`, { hint });
  };
  const [first, second] = new (yaml().Composer)(OPTIONS).compose(checkedTokens(text, refuse), true, text.length);
  const document = first as Document.Parsed;
  const problem = document.errors[0] ?? document.warnings[0];
  if (problem) {
    const hint = `Check the indentation, and that each key is followed by a colon and a space. ${QUOTE_IT}`;
    refuse(problem.pos[0], ...(SYNTAX_ERRORS[problem.code] ?? ["this is not valid YAML", hint]));
  }
  if (second) refuse(second.range[0], "a second YAML document starts", "Remove the --- line.");
  expandAliases(document, refuse);
  return { data: document.toJS(), lineOf: (path) => lineAt(text, offsetOfKey(document, path)) };
}

/** Drives the parser, which has no limit on nesting: it takes seconds to run out of stack. */
function* checkedTokens(text: string, refuse: Refuse): Generator<CST.Token> {
  const { CST, Lexer, Parser } = yaml();
  const parser = new Parser();
  for (const lexeme of new Lexer().lex(text)) {
    const pasted = /comment|quoted/.test(CST.tokenType(lexeme) ?? "") ? null : PASTED_CHARACTER.exec(lexeme);
    if (pasted) {
      const offset = parser.offset + pasted.index;
      if (/\p{P}/u.test(pasted[0])) refuse(offset, "the line has a curly quote", 'Use straight quotes: ".');
      const cause = `the line has a non-breaking space or invisible character (${spelledOut(pasted[0])})`;
      refuse(offset, cause, "Retype the line with plain spaces.");
    }
    yield* parser.next(lexeme);
    if (parser.stack.filter((token) => "items" in token).length > MAX_DEPTH) {
      refuse(parser.offset - 1, `nesting is deeper than the limit of ${MAX_DEPTH}`, "Remove the extra levels.");
    }
  }
  yield* parser.end();
}

/**
 * Puts each alias's value in its place, and checks the size and the keys of the result. The library's own ways to do so
 * (`maxAliasCount`, `uniqueKeys`) take quadratic time: over 8 s each for 20,000 aliases or keys, a fifth of a full file.
 */
function expandAliases(document: Document, refuse: Refuse): void {
  const { isMap, isPair, isScalar, isSeq, visit } = yaml();
  const anchors = new Map<string, Node>();
  let values = 0;

  function checkKeys(map: YAMLMap, ancestors: readonly unknown[]): void {
    const seen = new Set<unknown>();
    for (const { key } of map.items) {
      const word = String(key);
      if (word === "__proto__") refuse(offsetOf(key), "__proto__ cannot be a key", "Remove it.");
      if (seen.has(word)) {
        const path = ancestors.flatMap((node, at): KeyPath => {
          if (isSeq(node)) return [node.items.indexOf(ancestors[at + 1] ?? map)];
          return isPair(node) ? [String(node.key)] : [];
        });
        refuse(offsetOf(key), `${formatPath([...path, word])} is set twice`, "Keep one of the two.");
      }
      seen.add(word);
    }
  }

  // `visit` goes on into the node that a visitor returns.
  visit(document, {
    Alias(_place, alias, ancestors) {
      const value = anchors.get(alias.source);
      if (value && !ancestors.includes(value)) return value;
      return refuse(offsetOf(alias), "a value starts with * but is no alias", QUOTE_IT);
    },
    Value(place, node, ancestors) {
      if (place !== "key" && ++values > MAX_VALUES) {
        refuse(
          offsetOf(node),
          `with its aliases expanded the file has over ${MAX_VALUES} values`,
          "Use fewer aliases.",
        );
      }
      if (node.anchor) anchors.set(node.anchor, node);
      // Met again through an alias, the node must not take back a name that has since been given to another.
      node.anchor = undefined;
      if (isMap(node)) checkKeys(node, ancestors);
    },
  });
  visit(document, {
    Pair(_place, { key, value }) {
      if (!isScalar(key) || key.source !== "<<" || (isSeq(value) ? value.items : [value]).every(isMap)) return;
      refuse(offsetOf(key), "<< must name a section", "Write it as <<: *name.");
    },
  });
}

function offsetOfKey(document: Document, path: KeyPath): number {
  if (path.length === 0) return 0;
  const { isMap, isSeq } = yaml();
  const [above, last] = [path.slice(0, -1), path.at(-1)];
  const parent = document.getIn(above, true);
  const node = isMap(parent) ? parent.items.find(({ key }) => String(key) === last)?.key : undefined;
  const found = isSeq(parent) ? parent.items[Number(last)] : node;
  return found ? offsetOf(found) : offsetOfKey(document, above);
}

function offsetOf(node: unknown): number {
  return (node as Node).range?.[0] ?? 0;
}

export type KeyPath = readonly PropertyKey[];

export function isSection(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** `policy.rules[0].match`. A key is cut at a colon: with the space after it forgotten, the value is part of the key. */
export function formatPath(path: KeyPath): string {
  const step = (key: PropertyKey): string =>
    typeof key === "number"
      ? `[${key}]`
      : `.${spelledOut(
          String(key)
            .replace(/([:=]).+/s, "$1…")
            .slice(0, 60),
        )}`;
  return path.map(step).join("").replace(/^\./, "");
}
