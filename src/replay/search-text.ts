// Finds a phrase in a text however either was typed, formatted or escaped. It must also run in a browser.

import { escapeRegExp } from "../base/text.js";

/** A part of a text, as `slice` takes it. */
export type Span = [start: number, end: number];

/** A text in the form in which it is compared. */
export interface Normalised {
  text: string;
  /** The part of the original text that a part of this one came from. */
  original(span: Span): Span;
}

/** Gives the first `limit` places where the phrase occurs, in order and not overlapping. */
export type Finder = (text: string, limit?: number) => Span[];

/** Markdown's emphasis, strike-through and code. */
const MARKS = "*_~`";
/** Spaces beside these mean nothing: punctuation, and the scripts that put none between words. */
const NEEDS_NO_SPACE = /[,;:!?()[\]{}\u3001-\u30ff\u3400-\u9fff]/;

/** JSON inside JSON has more backslashes at each level. Markdown escapes its marks in the same way. */
const ESCAPE = /\\+(?:u([\da-fA-F]{4})|([nrt])|(["'/*_~`]))?/g;
/** Passes over ASCII, and the commonest letters that `foldCharacter` leaves as they are. */
const MAY_CHANGE = /[^\0-\x7f\xe0-\xff\u0430-\u045f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fff\uac00-\ud7a3]/g;
/** What Unicode may join to the character before it: accents, Hangul's vowels and finals, and kana's voicing. */
const JOINING = String.raw`[\p{M}\u1160-\u11ff\uff9e\uff9f]`;
const JOINS = new RegExp(JOINING, "uy");
const CHARACTER = new RegExp(`.${JOINING}{0,30}`, "suy");
const MAX_REMEMBERED = 10_000;

const foldedCharacters = new Map<string, string>();

/**
 * Gives quotes, dashes, letter case beyond ASCII and Unicode's equivalent spellings one form each, and drops invisible
 * characters. With `escaped`, it first reads backslashes as JSON does.
 */
export function normalise(text: string, escaped = false): Normalised {
  if (!escaped) return rewrite(text, characterEdits(text));
  const unescaped = rewrite(text, escapeEdits(text));
  const folded = normalise(unescaped.text);
  return { text: folded.text, original: (span) => unescaped.original(folded.original(span)) };
}

/** Null if nothing of the phrase is visible. */
export function finderOf(phrase: string): Finder | null {
  const plain = patternOf(normalise(phrase).text);
  if (!plain) return null;
  // `\table` is no tab before "able": a phrase does not begin with a space.
  const hasEscapes = phrase.includes("\\") && !/^\s*\\+[nrt]/.test(phrase);
  const unescaped = (hasEscapes && patternOf(normalise(phrase, true).text)) || plain;
  return (text, limit = Infinity) => {
    const asWritten = spansOf(plain, normalise(text), limit);
    // Only its writer knows whether `C:\new` holds a line break, so a text with a backslash is read both ways.
    if (!hasEscapes && !text.includes("\\")) return asWritten;
    const spans = [...asWritten, ...spansOf(unescaped, normalise(text, true), limit)];
    return withoutOverlaps(spans.sort(([a], [b]) => a - b)).slice(0, limit);
  };
}

/**
 * The pattern, and not `normalise`, allows for spaces, marks and ASCII's letter case, so that most texts are searched
 * without being copied. No two neighbouring parts of it accept the same character, so it never tries a place twice.
 */
function patternOf(phrase: string): RegExp | null {
  const marks = [...MARKS].filter((mark) => isEmphasis(mark, phrase)).join("");
  const gap = (before: string, typed: string, after: string): string => {
    const inNumber = /\d/.test(after) && /[\d,]/.test(before);
    if (!inNumber && NEEDS_NO_SPACE.test(before + after)) return `[\\s${marks}]*`;
    if (/\s/.test(typed)) return `[${marks}]*\\s[\\s${marks}]*`;
    return inNumber && typed === "" ? "" : `[${marks}]*`;
  };
  let [source, before] = ["", ""];
  for (const [, typed = "", character = ""] of phrase.matchAll(new RegExp(`([\\s${marks}]*)([^\\s${marks}])`, "g"))) {
    source += (before && gap(before, typed, character)) + escapeRegExp(character);
    before = character;
  }
  return source === "" ? null : new RegExp(source, "gi");
}

/** A mark that is no emphasis is meant as it stands, as in `2*3`, `~5` or `.*`. */
function isEmphasis(mark: string, phrase: string): boolean {
  const runs = phrase.match(new RegExp(`[${mark}]+`, "g"))?.length ?? 0;
  if (runs === 0 || new RegExp(`\\p{L}[${mark}]|[${mark}]\\p{L}`, "u").test(phrase)) return true;
  return runs > 1 && /[\p{L}\p{N}\p{So}]/u.test(phrase) && !new RegExp(`\\d[${mark}]+\\d`).test(phrase);
}

function spansOf(pattern: RegExp, { text, original }: Normalised, limit: number): Span[] {
  const spans: Span[] = [];
  pattern.lastIndex = 0;
  for (let match = pattern.exec(text); match; match = spans.length < limit ? pattern.exec(text) : null)
    spans.push(original([match.index, pattern.lastIndex]));
  return withoutOverlaps(spans);
}

function withoutOverlaps(spans: Span[]): Span[] {
  const kept: Span[] = [];
  for (const span of spans) if (span[0] >= (kept.at(-1)?.[1] ?? 0)) kept.push(span);
  return kept;
}

type Edit = [start: number, end: number, replacement: string];

function escapeEdits(text: string): Edit[] {
  return [...text.matchAll(ESCAPE)].map(({ 0: whole, 1: code, 2: space, 3: itself, index }) => {
    const character = code ? String.fromCharCode(Number.parseInt(code, 16)) : space ? " " : (itself ?? "\\");
    return [index, index + whole.length, character];
  });
}

function characterEdits(text: string): Edit[] {
  const edits: Edit[] = [];
  for (let done = 0; ; ) {
    MAY_CHANGE.lastIndex = done;
    if (!MAY_CHANGE.test(text)) return edits;
    const at = MAY_CHANGE.lastIndex - 1;
    JOINS.lastIndex = at;
    const start = at > done && JOINS.test(text) ? at - 1 : at;
    CHARACTER.lastIndex = start;
    const character = CHARACTER.exec(text)?.[0] ?? text.charAt(start);
    done = start + character.length;
    const folded = foldedCharacters.get(character) ?? foldCharacter(character);
    if (folded !== character) edits.push([start, done, folded]);
  }
}

/** One character, with its accents. */
function foldCharacter(character: string): string {
  const folded = character
    .replace(/\p{Default_Ignorable_Code_Point}/gu, "")
    .normalize("NFD")
    .replace(/[‘’‚‛‹›′´ʼʻ]/g, "'")
    .replace(/[“”„‟«»″]/g, '"')
    .replace(/[\p{Pd}−]/gu, "-")
    .replace("\x85", " ")
    .normalize("NFKD")
    // Going through capitals makes "ß" and "ss" alike, and the two Greek sigmas.
    .toLowerCase()
    .toUpperCase()
    .toLowerCase()
    .replaceAll("ς", "σ")
    .replace("i\u0307", "i")
    .normalize("NFKC");
  if (foldedCharacters.size < MAX_REMEMBERED) foldedCharacters.set(character, folded);
  return folded;
}

/** `edits` are in order, and do not overlap. */
function rewrite(text: string, edits: Edit[]): Normalised {
  if (edits.length === 0) return { text, original: (span) => span };
  /** Where each replacement begins in the result. */
  const starts: number[] = [];
  let [result, done] = ["", 0];
  for (const [start, end, replacement] of edits) {
    result += text.slice(done, start);
    starts.push(result.length);
    result += replacement;
    done = end;
  }
  const sourceOf = (at: number): Span => {
    const index = countUpTo(starts, at) - 1;
    const [start, end, replacement] = edits[index] ?? [0, 0, ""];
    const past = at - (starts[index] ?? 0) - replacement.length;
    return past < 0 ? [start, end] : [end + past, end + past + 1];
  };
  return { text: result + text.slice(done), original: ([start, end]) => [sourceOf(start)[0], sourceOf(end - 1)[1]] };
}

/** How many of the sorted numbers are at most `limit`. */
function countUpTo(sorted: number[], limit: number): number {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((sorted[middle] ?? 0) <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}
