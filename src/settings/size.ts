import { UsageError } from "../base/errors.js";
import { hasAmbiguousSeparator } from "./number.js";
import { quote } from "./wording.js";

const UNITS = ["B", "kB", "MB", "GB", "TB"];

/** Bytes, from `16MB` (powers of 1000) or `16MiB` (powers of 1024). `what` names the flag or key in errors. */
export function parseSize(text: string, what = "size"): number {
  const refuse = (cause: string): never => {
    throw new UsageError(`${what}: ${quote(text)} ${cause}`, {
      hint: "Write a number and a unit (B, kB, MB, GB, TB, or KiB, MiB, GiB, TiB), such as 16MB or 1.5GB.",
    });
  };
  const [, digits = "", unit = ""] = /^(\d[\d.,]*)\s*([a-z]*)$/i.exec(text.trim()) ?? refuse("is not a size");
  if (unit === "") refuse("has no unit");
  if (hasAmbiguousSeparator(digits)) refuse("has a separator that could mark decimals or thousands");
  const [, prefix = "b", binary] = /^(?:([kmgt])(i)?b?|b|bytes?)$/i.exec(unit) ?? refuse("has an unknown unit");
  const bytes = Math.round(Number(digits) * (binary ? 1024 : 1000) ** "bkmgt".indexOf(prefix.toLowerCase()));
  return Number.isSafeInteger(bytes) ? bytes : refuse("is not a usable size");
}

/** In powers of 1000: `512 B`, `1.5 kB`, `16 MB`, `340 GB`. */
export function formatSize(bytes: number): string {
  if (bytes < 0) return `-${formatSize(-bytes)}`;
  let value = bytes;
  let power = 0;
  for (; value >= 999.5 && power < UNITS.length - 1; power++) value /= 1000;
  return `${Number(value.toFixed(power > 0 && value < 100 ? 1 : 0))} ${UNITS[power]}`;
}
