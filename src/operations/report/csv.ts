import { printable } from "../../text.js";
import { type ReportLine, showTime } from "./model.js";

/** The byte order mark tells Excel that the file is UTF-8. */
export const CSV_HEADER =
  "\ufeffsection,time_utc,action,schema,thread_id,actor,case,details,journal_entry,thread_digest\r\n";

/** Where lists are separated by semicolons, a spreadsheet begins a cell after each, quotes or no quotes. */
const BEFORE_FORMULA = /(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g;
/** What a spreadsheet would turn into a number or a date, and what already looks guarded. */
const NOT_LEFT_AS_TEXT = /^[\d\s.,:/%-]+(e[+-]?\d+)?$|^'/i;

/** The largest CSV that the report's page carries inside itself. */
export const MAX_ATTACHED_BYTES: number = 20_000_000;

/** Gathers the CSV for the report's page. */
export class AttachedCsv {
  private rows: string[] | null = [CSV_HEADER];
  private bytes = 0;

  add(line: ReportLine): void {
    if (!this.rows) return;
    const row = csvRow(line);
    this.bytes += Buffer.byteLength(row);
    if (this.bytes > MAX_ATTACHED_BYTES) this.rows = null;
    else this.rows.push(row);
  }

  /** Null if it is too large. */
  get text(): string | null {
    return this.rows?.join("") ?? null;
  }
}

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
