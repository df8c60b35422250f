import { UsageError } from "../base/errors.js";
import { lineAt } from "./text-file.js";
import { spelledOut } from "./wording.js";
import { yamlLibrary } from "./yaml-library.js";

export const MAX_DEPTH = 20;
export const TOO_DEEP: [cause: string, hint: string] = [
  `nesting is deeper than the limit of ${MAX_DEPTH}`,
  "Remove the extra levels.",
];

/** Joiners belong in emoji and in some scripts, so they pass after a character that is not ASCII. */
const LOOKALIKE = /^[“”„‘’‚«»]|(?! |(?<=\P{ASCII})\p{Join_Control})[\p{Zs}\p{Cf}]/u;
const LITERAL = ["comment", "single-quoted-scalar", "double-quoted-scalar"];
const BLOCK_INDICATORS = ["seq-item-ind", "explicit-key-ind", "map-value-ind"];

/**
 * A quick pass for what the parser handles badly: text pasted from a page or a word processor, which parses but as
 * something else, and deep nesting, which takes it seconds to give up on.
 */
export function screenYaml(text: string, name: string): void {
  const refuse = (at: number, cause: string, hint: string): never => {
    throw new UsageError(`${name}:${lineAt(text, at)}: ${cause}`, { hint });
  };
  const { CST, Lexer } = yamlLibrary();
  let offset = 0;
  let brackets = 0;
  let blocksOnLine = 0;
  for (const token of new Lexer().lex(text)) {
    // The lexer adds markers of its own.
    if (!text.startsWith(token, offset)) continue;
    const type = CST.tokenType(token) ?? "";
    if (/^flow-(map|seq)-/.test(type)) brackets = Math.max(0, brackets + (type.endsWith("start") ? 1 : -1));
    else if (type === "newline") blocksOnLine = 0;
    else if (brackets === 0 && BLOCK_INDICATORS.includes(type)) blocksOnLine++;
    if (brackets + blocksOnLine > MAX_DEPTH) refuse(offset, ...TOO_DEEP);

    const found = LITERAL.includes(type) ? null : LOOKALIKE.exec(token);
    if (found) {
      const at = offset + found.index;
      if (/\p{P}/u.test(found[0])) refuse(at, "the line has a curly quote", 'Use straight quotes: ".');
      refuse(
        at,
        `the line has a non-breaking space or invisible character (${spelledOut(found[0])})`,
        "Retype the line with plain spaces.",
      );
    }
    offset += token.length;
  }
}
