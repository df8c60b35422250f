import { printable } from "../../text.js";
import { type ReportLine, showTime } from "./model.js";

/** The byte order mark tells Excel that the file is UTF-8. */
export const CSV_HEADER =
  "\ufeffsection,time_utc,action,schema,thread_id,actor,case,details,journal_entry,thread_digest\r\n";

/** Where lists are separated by semicolons, a spreadsheet begins a cell after each, quotes or no quotes. */
const BEFORE_FORMULA = /(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g;
/** What a spreadsheet would turn into a number or a date, and what already looks guarded. */
const NOT_LEFT_AS_TEXT = /^[\d\s.,:/%-]+(e[+-]?\d+)?$|^'/i;

export function csvRow(line: ReportLine): string {
  const { section, at, action, schema, threadId, actor, details, entry, digest } = line;
  const texts = [action, schema, threadId, actor, line.case, details].map(textCell);
  return `${[section, showTime(at), ...texts, entry ?? "", textCell(digest)].join()}\r\n`;
}

function textCell(text: string | null): string {
  if (!text) return "";
  const guarded = printable(text).replace(BEFORE_FORMULA, "$1'");
  const mark = NOT_LEFT_AS_TEXT.test(text) && !text.trimStart().startsWith("-") ? "'" : "";
  return `"${mark}${guarded.replaceAll('"', '""')}"`;
}
