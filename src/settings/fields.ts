import { z } from "zod";
import { UsageError } from "../base/errors.js";
import type { Age } from "./settings.js";
import { DAY, hasAmbiguousSeparator, parseDuration, parseLongDuration, parseSize } from "./units.js";
import { closest, quote } from "./wording.js";

/** A kind of value: what may be written, and what it becomes. */
type Field<Output, Input = string> = z.ZodType<Output, Input>;

/** Stands for the key in a parser's message; the loader knows the file, line and key, and puts them in its place. */
export const KEY = "<key>";

export function refuse(cause: string, hint: string): never {
  throw new UsageError(`${KEY}: ${cause}`, { hint });
}

/** Runs one of the parsers that flags use too, and turns its error into an issue. */
export function parsed<Input, Output>(
  input: Field<Input, Input>,
  parse: (value: Input, what: string) => Output,
): Field<Output, Input> {
  return input.transform((value, context) => {
    try {
      return parse(value, KEY);
    } catch (error) {
      if (!(error instanceof UsageError)) throw error;
      context.addIssue({ code: "custom", message: error.message, params: { hint: error.hint } });
      return z.NEVER;
    }
  });
}

const WITH_UNIT = "^\\s*[0-9][0-9.]*\\s*[A-Za-z]";
const durationText = z.string({ error: "must be a duration with a unit, such as 14d" }).meta({ pattern: WITH_UNIT });
const numeric = z.union([z.number(), z.string()], { error: "must be a number" });

export const text = parsed(z.string(), (value) => {
  if (value === "") refuse("is empty", "Give it a value, or leave it out.");
  if (value.includes("\0")) refuse("holds a NUL character", "Remove it.");
  return value;
});

/** Postgres cuts a longer name short, and would then act on whatever has the shorter one. */
export const sqlName = parsed(text, (name) =>
  Buffer.byteLength(name) <= 63 ? name : refuse("is longer than the 63 bytes of a Postgres name", "Check the name."),
);

export const metadataValue = z
  .union([z.string(), z.number(), z.boolean()], { error: "must be one text, number or boolean" })
  .transform(String);

export const period = parsed(durationText, parseLongDuration);

export const age: Field<Age> = parsed(
  z.string({ error: "must be a duration with a unit, such as 14d, or never" }).meta({
    pattern: `${WITH_UNIT}|^(never|Never|NEVER)$`,
  }),
  (value, what) => {
    if (value.trim().toLowerCase() === "never") return "never";
    if (!/\d/.test(value)) refuse(`${quote(value)} is not an age`, "Write a duration such as 14d, or never.");
    return parseLongDuration(value, what);
  },
);

/** Zero turns a Postgres timeout off, and Node's timers overflow after 24 days. */
export const timeout = parsed(durationText, (value, what) => {
  const ms = parseDuration(value, what);
  return ms > 0 && ms <= 24 * DAY ? ms : refuse(`${quote(value)} is out of range`, "Give a time from 1ms to 24d.");
});

const sizeText = z.string({ error: "must be a size with a unit, such as 16MB" }).meta({ pattern: WITH_UNIT });
const positiveSize = (value: string, what: string): number =>
  parseSize(value, what) || refuse("is zero", "Give a size such as 16MB.");

export const size = parsed(sizeText, positiveSize);
export const rate = parsed(sizeText, (value, what) => positiveSize(value.replace(/\/s$/i, ""), what));

export function count(max: number): Field<number, number | string> {
  return parsed(numeric.meta({ minimum: 1, maximum: max }), (value) => {
    const number = /^\d+$/.test(String(value).trim()) ? Number(value) : 0;
    if (number >= 1 && number <= max) return number;
    return refuse(
      `${quote(String(value))} is not a whole number from 1 to ${max}`,
      "Write digits only, in that range.",
    );
  });
}

export const price = parsed(numeric, (value) => {
  const digits = String(value).trim();
  if (/^(\d+(\.\d+)?|\.\d+)$/.test(digits) && (typeof value === "number" || !hasAmbiguousSeparator(digits))) {
    return Number(digits);
  }
  return refuse(`${quote(digits)} is not a clear price`, "Write it as 0.115, 1.1250 or 1125, with no currency sign.");
});

export const flag = parsed(z.union([z.boolean(), z.string()], { error: "must be true or false" }), (value) => {
  if (/^(true|yes|on)$/i.test(String(value))) return true;
  return /^(false|no|off)$/i.test(String(value)) ? false : refuse("is neither true nor false", "Write one of the two.");
});

/** One of a few words, in any letter case. Tools that speak YAML 1.1 rewrite `off` as `false`. */
export function oneOf<const Word extends string>(words: readonly Word[]): Field<Word, Word> {
  const input = z.unknown().meta({ enum: [...words] }) as Field<Word, Word>;
  return parsed(input, (value) => {
    const typed = (typeof value === "object" ? "" : String(value)).trim().replace(/^(false|no)$/i, "off");
    const word = words.find((known) => known.toLowerCase() === typed.toLowerCase());
    if (word) return word;
    const near = closest(typed, words);
    return refuse(`must be one of ${words.join(", ")}`, near ? `Did you mean ${near}?` : "Write one of those.");
  });
}

/** The value never reaches a message: it may hold a password or a token. */
export function url(start: RegExp, form: string): Field<string> {
  return parsed(z.string(), (value: string) => {
    const trimmed = value.trim();
    if (/\$\{\w+\}/.test(trimmed)) {
      refuse("names a variable, and variables are not expanded", "Give the whole URL, in the file or the environment.");
    }
    if (/^["'“‘]/.test(trimmed)) refuse("starts with a quote", "Remove the quotes from the value.");
    if (!start.test(trimmed)) refuse(trimmed ? "is not a URL of the right kind" : "is empty", `Write it as ${form}.`);
    return trimmed.replace(/^\w+/, (scheme) => scheme.toLowerCase());
  });
}
