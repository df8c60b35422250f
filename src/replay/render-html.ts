import { createHash } from "node:crypto";
import { printable } from "../base/text.js";
import {
  describeSteps,
  graphStateTitle,
  hasFinalState,
  interruptEntries,
  messageEntries,
  type StepText,
  showReason,
  showTime,
  stateEntries,
  strayEntries,
  summaryRows,
  type TranscriptEntry,
} from "./describe-steps.js";
import type { Replay } from "./model.js";
import { printableLines } from "./plain-text.js";

const MAX_INDENTS = 3;

/** One file that runs no script and loads nothing. */
export function renderHtml(replay: Replay): string {
  const at = hasFinalState(replay) ? "" : ` at step ${replay.stateStep}`;
  const sections = [
    { id: "conversation", title: `Conversation${at}`, body: renderEntries(replay.messages.flatMap(messageEntries)) },
    { id: "approvals", title: "Questions and approvals", body: renderApprovals(replay) },
    { id: "steps", title: "Step by step", body: describeSteps(replay).map(renderStep).join("\n") },
    { id: "stray", title: "Writes whose checkpoint is gone", body: renderEntries(strayEntries(replay)) },
    { id: "state", title: graphStateTitle(replay), body: renderEntries(stateEntries(replay)) },
  ].filter(({ body }) => body !== "");
  const summary = summaryRows(replay).map(
    ([label, text]) => `<div><dt>${label}</dt><dd>${escapeLine(text)}</dd></div>`,
  );

  return `${htmlHead(`Replay of ${escapeLine(replay.threadId)}`, PAGE_STYLE)}
<body>
<header>
<h1>Thread replay</h1>
<dl class="facts">${summary.join("")}</dl>
${renderCompleteness(replay)}
<nav>${sections.map(({ id, title }) => `<a href="#${id}">${title}</a>`).join("")}</nav>
</header>
<main>
${sections.map(({ id, title, body }) => `<section id="${id}">\n<h2>${title}</h2>\n${body}\n</section>`).join("\n")}
</main>
<footer>Written by coldthread from the stored checkpoints alone. No graph, tool or model was run. Times are in UTC.</footer>
</body>
</html>
`;
}

function renderCompleteness({ complete, reasons, notes }: Replay): string {
  const remarks = notes.map((note) => `<p>${escapeLine(note)}</p>`).join("");
  if (complete)
    return `<div class="verdict"><p><strong>Complete.</strong> Every stored step could be read in full.</p>${remarks}</div>`;
  const items = reasons.map((reason) => `<li>${escapeLine(showReason(reason))}</li>`).join("");
  return `<div class="verdict incomplete"><p><strong>Not complete.</strong></p><ul>${items}</ul>${remarks}</div>`;
}

function renderApprovals({ steps }: Replay): string {
  const asked = steps.flatMap((step) =>
    [...step.tasks, ...step.pending]
      .filter((task) => task.interrupts.some(({ relayed }) => !relayed))
      .map((task) => {
        const title = `${task.node ?? "Resumed"}${step.superseded ? " (superseded)" : ""}`;
        const link = `<a href="#step-${step.number}">step ${step.number}</a> · ${showTime(step.time)}`;
        return `<article><h3><bdi>${escapeLine(title)}</bdi><small>${link}</small></h3>${renderEntries(interruptEntries(task))}</article>`;
      }),
  );
  return asked.join("\n");
}

function renderStep({ step, dividers, title, entries }: StepText): string {
  const classes = `depth-${Math.min(step.depth, MAX_INDENTS)}${step.superseded ? " superseded" : ""}`;
  const timeAndId = `<small>${showTime(step.time)} · ${escapeLine(step.checkpointId)}</small>`;
  const heading = `<h3><span class="number">${step.number}</span><bdi>${escapeLine(title)}</bdi>${timeAndId}</h3>`;
  const before = dividers.map((divider) => `<p class="divider">${escapeLine(divider)}</p>`).join("");
  return `${before}<article id="step-${step.number}" class="${classes}">${heading}${renderEntries(entries)}</article>`;
}

function renderEntries(entries: TranscriptEntry[]): string {
  const rows = entries.map(({ tone, label, text }) => {
    return `<div class="${tone}"><dt>${escapeLine(label)}</dt><dd>${escapeHtml(printableLines(text).join("\n"))}</dd></div>`;
  });
  return rows.length > 0 ? `<dl>${rows.join("\n")}</dl>` : "";
}

/** A user's text as one line of escaped HTML. */
export function escapeLine(text: string): string {
  return escapeHtml(printable(text));
}

function escapeHtml(text: string): string {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** The start of a page that runs no script and loads nothing, up to its body. `title` is already escaped. */
export function htmlHead(title: string, style: string): string {
  const hash = createHash("sha256").update(style).digest("base64");
  return `<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-${hash}'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>${title}</title>
<style>${style}</style>
</head>`;
}

export const PAGE_STYLE = `
:root { color-scheme: light; --ink: #1d2329; --soft: #59636e; --line: #d8dee4; }
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 58rem; padding: 2.5rem 1.5rem 4rem; background: #fff; color: var(--ink);
  font: 15px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, "Helvetica Neue", Arial, sans-serif; }
h1 { font-size: 1.6rem; margin: 0 0 1rem; }
h2 { font-size: 1.15rem; margin: 2.25rem 0 .75rem; padding-bottom: .35rem; border-bottom: 1px solid var(--line); }
h3 { display: flex; flex-wrap: wrap; gap: 0 .6rem; align-items: baseline; margin: 0 0 .25rem; font-size: 1rem; }
h3 small { margin-left: auto; color: var(--soft); font-size: .8rem; font-weight: 400; }
h3 .number { color: var(--soft); font-weight: 400; }
h3, p, li, dt, dd { overflow-wrap: anywhere; }
a { color: #0b5cad; }
nav { display: flex; flex-wrap: wrap; gap: .25rem 1.25rem; margin-top: 1rem; }
dl, dd { margin: 0; }
dl > div { display: grid; grid-template-columns: 10rem minmax(0, 1fr); gap: 0 1rem; margin: .2rem 0;
  padding: .25rem .6rem; border-left: 3px solid transparent; }
dt { color: var(--soft); }
dd { white-space: pre-wrap; unicode-bidi: plaintext; overflow: clip; }
.facts > div { margin: 0; padding: .1rem 0; border: 0; }
.human { border-color: #2f6fb5; background: #eef4fb; }
.ai { border-color: #3f8a5c; background: #f0f7f2; }
.tool, .system { border-color: #98a2ad; background: #f6f7f9; }
.question, .answer { border-color: #b7801b; background: #fdf7e8; }
.error { border-color: #b93a32; background: #fcf0ef; }
.human dt, .ai dt, .question dt, .answer dt, .error dt { color: var(--ink); font-weight: 600; }
.tool dd, .data dd, .removed dd { font: .85rem/1.65 ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; }
.note dd, .removed dd { color: var(--soft); }
.verdict { margin-top: 1rem; padding: .6rem .9rem; border: 1px solid var(--line); border-radius: 4px; }
.verdict.incomplete { border-color: #b7801b; background: #fdf7e8; }
.verdict p, .verdict ul { margin: .15rem 0; }
article { padding: .6rem 0; border-bottom: 1px solid #eceff2; }
article:target h3 { background: #fdf7e8; }
.depth-1, .depth-2, .depth-3 { padding-left: 1rem; border-left: 1px solid #b9c2cb; }
.depth-1 { margin-left: 1rem; } .depth-2 { margin-left: 2.5rem; } .depth-3 { margin-left: 4rem; }
.superseded h3 { color: var(--soft); }
.divider { margin: 1.5rem 0 .25rem; padding: .35rem .6rem; background: #eceff2; font-weight: 600; }
footer { margin-top: 2.5rem; color: var(--soft); font-size: .85rem; }
@media screen and (max-width: 36rem) { dl > div { grid-template-columns: minmax(0, 1fr); } }
@page { margin: 18mm 16mm; @bottom-right { content: "Page " counter(page) " of " counter(pages); font: 8pt sans-serif; } }
@media print {
  html { font-size: 10pt; }
  body { max-width: none; padding: 0; font-size: 1rem; }
  nav { display: none; }
  a { color: inherit; text-decoration: none; }
  h2, h3, .divider { break-after: avoid; }
  h3 { break-inside: avoid; }
  h3:last-child { break-after: auto; }
  dd { overflow: visible; }
}
`;
