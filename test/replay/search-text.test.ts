import fc from "fast-check";
import { expect, test } from "vitest";
import { withoutBase64 } from "../../src/encodings/attachments.js";
import { finderOf, normalise } from "../../src/replay/search-text.js";

const found = (phrase: string, text: string) => finderOf(phrase)(text).map((span) => text.slice(...span));
const check = (property) => fc.assert(property, { seed: 17, numRuns: 400 });

test.each([
  ["I don't want", "No, I don’t want it", "I don’t want"],
  ["I don’t want", "No, I don't want it", "I don't want"],
  ['said "no"', "she said “no”.", "said “no”"],
  ["a full refund", "a full\r\n   refund.", "a full\r\n   refund"],
  ["  a  full refund\n", "a full\u00a0refund", "a full\u00a0refund"],
  ["is not refundable", "It is **not** refundable", "is **not** refundable"],
  ["is **not** refundable", "It is _not_ refundable", "is _not_ refundable"],
  ["get_weather failed", "_`get_weather`_ failed", "get_weather`_ failed"],
  ["get_weather", "get\\_weather", "get\\_weather"],
  ["total: $1,200", "**Total:** $**1,200**", "Total:** $**1,200"],
  ["Zoë's café", String.raw`{"note": "Zo\u00eb\u2019s\ncafe\u0301"}`, String.raw`Zo\u00eb\u2019s\ncafe\u0301`],
  ['say "hi" 😀', String.raw`"say \\\"hi\\\" \\ud83d\\ude00"`, String.raw`say \\\"hi\\\" \\ud83d\\ude00`],
  [String.raw`don\u2019t`, "don't", "don't"],
  ['"amount":500', '{"amount": 500}', '"amount": 500'],
  ["new", String.raw`C:\new\table`, "new"],
  [String.raw`C:\new`, String.raw`"C:\\new"`, String.raw`C:\\new`],
  ["STRASSE", "Straße", "Straße"],
  ["istanbul", "İSTANBUL", "İSTANBUL"],
  ["οδος", "ΟΔΟΣ", "ΟΔΟΣ"],
  ["office 42", "oﬃce ４２", "oﬃce ４２"],
  ["한글", "한글".normalize("NFD"), "한글".normalize("NFD")],
  ["返金します", "返金\nします", "返金\nします"],
  ["well-known...", "well\u2011kno\u00adwn…", "well\u2011kno\u00adwn…"],
  ["***", "a *** b", "***"],
  ["2*3*4", "is 2*3*4", "2*3*4"],
])("%j is found in %j", (phrase, text, part) => {
  expect(found(phrase, text)).toEqual([part]);
});

test.each([
  ["notable", "no table"],
  ["no table", "notable"],
  ["cafe", "cafe\u0301"],
  ["23", "2*3"],
  ["1,200", "1, 200"],
  ["example.com", "For example. Come in"],
  [".*", "Any text."],
  [String.raw`\table`, "able"],
  ["하", "한"],
])("%j is not found in %j", (phrase, text) => {
  expect(found(phrase, text)).toEqual([]);
});

test("a phrase with nothing visible has no finder", () => {
  expect(["", " \n", "\u200b"].map(finderOf)).toEqual([null, null, null]);
});

const WORDS = ["don't", '"yes"', "café", "Zoë", "naïve", "straße", "한글", "ΟΔΟΣ", "😀", "8841", "e-mail", "a/b", "it"];
const STYLES: ((word: string) => string)[] = [
  (word) => word,
  (word) => word.toUpperCase(),
  (word) => word.normalize("NFD"),
  (word) =>
    word
      .replace("'", "’")
      .replace(/"(.*)"/, "“$1”")
      .replace("-", "–"),
  ...["*", "**", "_", "`", "~~", "***"].map((mark) => (word: string) => mark + word + mark),
];
const asPython = (text: string) =>
  JSON.stringify(text).replace(/[^ -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);

test("a phrase is found however it is written, and the match is that part of the text", () => {
  const word = fc.record({
    word: fc.constantFrom(...WORDS),
    styles: fc.array(fc.constantFrom(...STYLES), { maxLength: 2 }),
    space: fc.constantFrom(" ", "  ", "\n", "\r\n\t", "\u00a0", " \u200b"),
  });
  check(
    fc.property(fc.array(word, { minLength: 1, maxLength: 6 }), fc.nat(2), (words, levels) => {
      const phrase = words.map(({ word }) => word).join(" ");
      const written = words.map(({ word, styles, space }) => styles.reduce((at, style) => style(at), word) + space);
      let text = `ﬁ\u200b … # ${written.join("")}# ﬁ`;
      for (let level = 0; level < levels; level++) text = asPython(text);
      const [part, ...others] = found(phrase, text);
      expect(others).toEqual([]);
      expect(part).not.toContain("#");
      expect(found(phrase, part)).toEqual([part]);
      expect(found(written.join(""), phrase)).toEqual([phrase]);
    }),
  );
});

const anyText = (unit) => fc.string({ unit, maxLength: 12, size: "max" });
const awkward = fc.oneof(fc.constantFrom(..."*_~`\\nu01 ,:\n'’\"aé"), fc.string({ unit: "grapheme", maxLength: 1 }));

test("whatever is copied out of a text is found in it", () => {
  check(
    fc.property(anyText(awkward), anyText(awkward), anyText(awkward), (before, copied, after) => {
      const spans = finderOf(copied)?.(`${before}.${copied}.${after}`);
      expect(spans?.length).not.toBe(0);
    }),
  );
});

test("Unicode's canonical forms normalise alike, and each part maps back to what it came from", () => {
  check(
    fc.property(anyText("grapheme"), (text) => {
      const { text: normal, original } = normalise(text);
      const comparable = (form: string) => normalise(form).text.toLowerCase();
      expect(comparable(text.normalize("NFD"))).toBe(comparable(text.normalize("NFC")));
      for (const { 0: character, index } of normal.matchAll(/./gsu))
        expect(comparable(text.slice(...original([index, index + character.length])))).toContain(
          character.toLowerCase(),
        );
    }),
  );
});

test("the shortest run of base64 is folded wherever it stands in a text", () => {
  const picture = Buffer.concat([Buffer.from("89504e470d0a1a0a", "hex"), Buffer.alloc(37, 7)]).toString("base64");
  for (let offset = 0; offset < 130; offset++) {
    const before = offset === 0 ? "" : `${"some words ".repeat(12).slice(0, offset - 1)} `;
    for (const after of ["", " and more"]) expect(withoutBase64(before + picture + after)).not.toContain(picture);
  }
});
