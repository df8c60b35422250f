import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { DAY, formatDuration, formatSize, parseDuration, parseSize, parseTime } from "../../src/settings/units.js";
import { parseWhere } from "../../src/settings/where.js";
import { refusal } from "./support.js";

describe("durations", () => {
  it.each([
    ["0s", 0],
    ["250ms", 250],
    ["5m", 300_000],
    ["1h30m", 5_400_000],
    ["1.5h", 5_400_000],
    ["0.1ms", 1],
    ["14D", 14 * DAY],
    [" 14\u00a0days ", 14 * DAY],
    ["2 Weeks", 14 * DAY],
    ["7y", 2555 * DAY],
  ])("reads %s", (text, ms) => expect(parseDuration(text, "--older-than")).toBe(ms));

  it.each([
    ["14", "has no unit"],
    ["0", "has no unit"],
    ["", "not a duration"],
    ["-1d", "not a duration"],
    ["1h30", "not a duration"],
    ["6M", "183d for 6 months"],
    ["1y6m", "minutes or months"],
    ["3 months", "Write 91d"],
    ["2 moons", "unknown unit"],
    ["1,5h", "decimals or thousands"],
    ["1.000d", "decimals or thousands"],
    ["1001y", "limit"],
  ])("refuses %j", async (text, cause) => {
    expect(await refusal(() => parseDuration(text, "--older-than"))).toMatch(new RegExp(`^--older-than: .*${cause}`));
  });

  it("prints what it can read back, rounded down by under 5%", () => {
    expect([0, 250, 2500, 90_000, 14 * DAY].map(formatDuration)).toEqual(["0s", "250ms", "2.5s", "1min 30s", "14d"]);
    const roundTrip = fc.property(fc.oneof(fc.nat(1000), fc.integer({ min: 2000, max: 4000 * DAY })), (ms) => {
      const back = parseDuration(formatDuration(ms), "");
      return back <= ms && back >= ms * 0.95;
    });
    fc.assert(roundTrip, { seed: 1 });
  });
});

describe("sizes", () => {
  it.each([
    ["512B", 512],
    ["16MB", 16e6],
    ["16 mib", 16 * 2 ** 20],
    ["1.5G", 1.5e9],
  ])("reads %s", (text, bytes) => {
    expect(parseSize(text, "size")).toBe(bytes);
  });
  it.each(["16", "MB", "-1MB", "1,5MB", "1.2.3MB", "16 megs", "99999999TB"])("refuses %s", async (text) => {
    expect(await refusal(() => parseSize(text, "--bytes"))).toContain(`--bytes: "${text}"`);
  });
  it("prints", () => {
    expect([0, 999, 1500, 999_999, 340.4e9].map(formatSize)).toEqual(["0 B", "999 B", "1.5 kB", "1 MB", "340 GB"]);
  });
});

describe("times", () => {
  it.each([
    ["2026-03-31", "2026-03-31T00:00:00.000Z"],
    ["2026-03-31T14:30", "2026-03-31T14:30:00.000Z"],
    ["2026-03-31T20:00+05:30", "2026-03-31T14:30:00.000Z"],
    ["2026-03-31 09:30:01.123456-05", "2026-03-31T14:30:01.123Z"],
  ])("reads %s", (text, iso) => expect(parseTime(text, "--as-of").toISOString()).toBe(iso));

  it.each([
    ["01/02/2026", "day and month"],
    ["2026-02-30", "does not exist"],
    ["2026-01-01T25:00", "does not exist"],
    ["1767225600", "ISO 8601"],
    ["2026-01-01 10:00 IST", "ISO 8601"],
  ])("refuses %s", async (text, cause) => expect(await refusal(() => parseTime(text, "--as-of"))).toContain(cause));
});

describe("--where", () => {
  it("splits at the first = and drops no condition", () => {
    const where = parseWhere(["a=b=c", " pasted = u42\u00a0 ", "a=b=c", "__proto__=x"]);
    expect(Object.entries(where)).toEqual([
      ["a", "b=c"],
      ["pasted", "u42"],
      ["__proto__", "x"],
    ]);
  });
  it.each(["tenant", "=acme", "tenant != acme", "tenant!=acme"])("refuses %s", async (pair) => {
    expect(await refusal(() => parseWhere([pair]))).toContain("is not KEY=VALUE");
  });
  it.each(["tenant=", "tenant=  "])("refuses the empty value of %j", async (pair) => {
    expect(await refusal(() => parseWhere([pair]))).toContain("no value");
  });
  it("refuses two values for a key", async () => {
    expect(await refusal(() => parseWhere(["a=1", "a=2"]))).toContain("two values");
  });
});
