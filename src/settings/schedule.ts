import { createRequire } from "node:module";
import { UsageError } from "../base/errors.js";
import { quote, spelledOut } from "./wording.js";

/** A cron expression that BullMQ will accept, and that comes round. */
export function parseCron(text: string, what: string): string {
  const fields = text.trim().split(/\s+/);
  const cron = fields.join(" ");
  const refuse = (cause: string): never => {
    throw new UsageError(`${what}: ${quote(text)} is not a cron expression (${cause})`, {
      hint: 'Give minute, hour, day, month and weekday: "30 2 * * *" is every night at 02:30.',
    });
  };
  // The parser would fill in missing fields, and turn "30 2" into something else.
  if (!cron.startsWith("@") && fields.length !== 5 && fields.length !== 6) refuse("it needs five fields");
  // Loaded here because it brings a date library that most commands have no use for.
  const { CronExpressionParser } = createRequire(import.meta.url)("cron-parser") as typeof import("cron-parser");
  try {
    CronExpressionParser.parse(cron, { tz: "UTC" }).next();
  } catch (error) {
    refuse(spelledOut((error as Error).message.slice(0, 100)));
  }
  return cron;
}

export function parseTimeZone(text: string, what: string): string {
  const zone = text.trim();
  if (/^(utc|gmt)$/i.test(zone)) return "UTC";
  // Node takes IST for India and BST for Bangladesh, and takes offsets only in newer versions.
  if (/^([a-z]{3}$|[+-])/i.test(zone) || !isTimeZone(zone)) {
    throw new UsageError(`${what}: ${quote(text)} is not the name of a time zone`, {
      hint: "Use UTC or a name such as Asia/Kolkata, not an abbreviation or an offset.",
    });
  }
  return zone;
}

function isTimeZone(timeZone: string): boolean {
  try {
    new Intl.DateTimeFormat("en", { timeZone });
    return true;
  } catch {
    return false;
  }
}
