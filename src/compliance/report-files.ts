// Writes the auditor's report as HTML and as CSV.

import { printable } from "../base/text.js";
import { escapeLine, htmlHead, PAGE_STYLE } from "../replay/render-html.js";
import {
  describePeriod,
  describeSoundJournal,
  formatTotals,
  type Report,
  type ReportLine,
  SECTIONS,
  type Section,
  showTime,
} from "./report.js";
import { describeUncopied } from "./verify-journal.js";

/** The largest CSV that the report's page carries inside itself. */
export const MAX_ATTACHED_BYTES: number = 20_000_000;

/** The byte order mark tells Excel that the file is UTF-8. */
export const CSV_HEADER =
  "\ufeffsection,time_utc,action,schema,thread_id,actor,case,details,journal_entry,thread_digest\r\n";

/** Where lists are separated by semicolons, a spreadsheet begins a cell after each, quotes or no quotes. */
const BEFORE_FORMULA = /(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g;
/** Text that a spreadsheet would turn into a number or a date, or that already begins with the escaping apostrophe. */
const NOT_LEFT_AS_TEXT = /^[\d\s.,:/%-]+(e[+-]?\d+)?$|^'/i;

const REPORT_STYLE = `${PAGE_STYLE}
body { max-width: 72rem; }
table { width: 100%; border-collapse: collapse; font-size: .87rem; }
th, td { padding: .3rem .6rem .3rem 0; border-bottom: 1px solid #eceff2; text-align: left; vertical-align: top; }
th { color: var(--soft); font-weight: 400; }
td { overflow-wrap: anywhere; unicode-bidi: plaintext; }
.lines { table-layout: fixed; }
.lines th:nth-child(1) { width: 15%; } .lines th:nth-child(2) { width: 12%; } .lines th:nth-child(3) { width: 20%; }
.lines th:nth-child(4), .lines th:nth-child(5) { width: 10%; } .lines th:last-child { width: 7%; }
.totals { max-width: 32rem; margin-top: 1rem; font-size: 1rem; }
.totals td { text-align: right; font-weight: 600; font-variant-numeric: tabular-nums; }
.verdict.damaged { border-color: #b3261e; background: #fdf0ef; }
.soft { color: var(--soft); }
tr { break-inside: avoid; }
`;
const HEADINGS = ["Time (UTC)", "Action", "Thread", "Actor", "Case", "Details", "Entry"];
const TITLES: Record<Section, [title: string, explanation: string]> = {
  archived: ["Archived", "Each archive was read back from the store and checked before any row was deleted."],
  verified: ["Verified", "Later checks of stored archives, and restore drills."],
  read: ["Read", "Readings through coldthread. Direct reads of the database or the store are not seen."],
  held: [
    "Held",
    "The holds in force when this report was made, then those placed and released in the period. A hold on a filter counts once, however many threads it covers.",
  ],
  erased: ["Erased", "Erasures, and archives destroyed after their retention. An erased thread has only its digest."],
  overdue: ["Overdue", "As things stood when this report was made, whatever the period."],
  other: ["Policy and operations", "Changes of policy and retention, pauses and rebuilds."],
};

/** One file that runs no script and loads nothing. `csv` goes inside it, as a download. */
export function renderReport(report: Report, csv: string | null): string {
  const totals = formatTotals(report).map(
    ([label, count]) => `<tr><th scope="row">${label}</th><td>${count}</td></tr>`,
  );
  return `${htmlHead("Records report", REPORT_STYLE)}
<body>
<header>
<h1>Records report</h1>
<p>${describePeriod(report)}</p>
${renderJournalCheck(report)}
<table class="totals">${totals.join("\n")}</table>
<p>${renderCsvLink(report, csv)}</p>
<nav>${SECTIONS.map((id) => `<a href="#${id}">${TITLES[id][0]}</a>`).join("")}</nav>
</header>
<main>
${SECTIONS.map((id) => renderSection(id, report.sections[id])).join("\n")}
</main>
<footer>Made by coldthread at ${showTime(report.madeAt.toISOString())} UTC, from its journal and catalog.</footer>
</body>
</html>
`;
}

function renderCsvLink({ since, until }: Report, csv: string | null): string {
  if (csv !== null) {
    const address = `data:text/csv;charset=utf-8;base64,${Buffer.from(csv).toString("base64")}`;
    return `<a download="coldthread-report.csv" href="${address}">Download every line as CSV</a>`;
  }
  const period = `${since ? `--since ${since.toISOString()} ` : ""}--until ${until.toISOString()}`;
  return `The CSV of every line is too large to come with this page. Download it from the console's Journal page, or run <code>coldthread report ${period} --csv FILE</code>.`;
}

function renderJournalCheck(report: Report): string {
  const { journal, journalPart } = report;
  const { sound, faults, head, copiedThrough } = journal;
  if (sound) {
    return `<div class="verdict"><p><strong>${describeSoundJournal(report)}</strong> Its chain holds ${journalPart ? `from entry ${journalPart.first} ` : ""}through entry ${head.seq}, and agrees with its copies in the store, which reach entry ${copiedThrough}.</p><p class="soft">${journalPart ? "Last entry checked" : "Head"}: ${head.seq}:${escapeLine(head.hash)}</p></div>`;
  }
  if (faults.length === 0) {
    return `<div class="verdict incomplete"><p><strong>The journal is not fully checked, so this report may be incomplete.</strong></p><p>${describeUncopied(journal)}.</p></div>`;
  }
  const items = faults.map(({ message }) => `<li>${escapeLine(message)}.</li>`).join("");
  return `<div class="verdict damaged"><p><strong>The journal is damaged, so this report may be wrong.</strong></p><ul>${items}</ul></div>`;
}

function renderSection(id: Section, { count, lines }: Report["sections"][Section]): string {
  const [title, explanation] = TITLES[id];
  const head = `<thead><tr>${HEADINGS.map((heading) => `<th scope="col">${heading}</th>`).join("")}</tr></thead>`;
  const table =
    count === 0 ? "<p>Nothing.</p>" : `<table class="lines">${head}\n${lines.map(renderRow).join("\n")}</table>`;
  const more = `<p>These are the first ${lines.length} of ${count.toLocaleString("en-US")} lines. The CSV has them all.</p>`;
  return `<section id="${id}"><h2>${title}</h2><p class="soft">${explanation}</p>\n${table}${count > lines.length ? more : ""}</section>`;
}

function renderRow({
  at,
  action,
  schema,
  threadId,
  digest,
  actor,
  details,
  entry,
  case: caseName,
}: ReportLine): string {
  const text = (value: string | null): string => escapeLine(value ?? "");
  const schemaPrefix = schema && schema !== "public" ? `<span class="soft">${text(schema)}:</span> ` : "";
  const digestOnly = digest ? `<span class="soft">digest ${text(digest.slice(0, 12))}</span>` : "";
  const thread = threadId === null ? digestOnly : schemaPrefix + text(threadId);
  const cells = [showTime(at), text(action), thread, text(actor), text(caseName), text(details), entry ?? ""];
  return `<tr>${cells.map((cell) => `<td>${cell}</td>`).join("")}</tr>`;
}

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
  const escaped = printable(text).replace(BEFORE_FORMULA, "$1'");
  const mark = NOT_LEFT_AS_TEXT.test(text) && !text.trimStart().startsWith("-") ? "'" : "";
  return `"${mark}${escaped.replaceAll('"', '""')}"`;
}
