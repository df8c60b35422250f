import { printable } from "../text.js";
import { type Entry, interruptEntries, messageEntries } from "./entries.js";
import { htmlHead } from "./html-head.js";
import { STYLE } from "./html-style.js";
import type { Replay } from "./model.js";
import {
  narrate,
  type Passage,
  showReason,
  showTime,
  stateEntries,
  stateTitle,
  strayEntries,
  summaryOf,
} from "./narration.js";
import { harmlessLines } from "./plain-text.js";

const MAX_INDENTS = 3;

/** One file that runs no script and loads nothing. */
export function renderHtml(replay: Replay): string {
  const at = stateTitle(replay).startsWith("Final") ? "" : ` at step ${replay.stateStep}`;
  const sections = [
    { id: "conversation", title: `Conversation${at}`, body: list(replay.messages.flatMap(messageEntries)) },
    { id: "approvals", title: "Questions and approvals", body: approvals(replay) },
    { id: "steps", title: "Step by step", body: narrate(replay).map(passage).join("\n") },
    { id: "stray", title: "Writes whose checkpoint is gone", body: list(strayEntries(replay)) },
    { id: "state", title: stateTitle(replay), body: list(stateEntries(replay)) },
  ].filter(({ body }) => body !== "");
  const facts = summaryOf(replay).map(([label, text]) => `<div><dt>${label}</dt><dd>${line(text)}</dd></div>`);

  return `${htmlHead(`Replay of ${line(replay.threadId)}`, STYLE)}
<body>
<header>
<h1>Thread replay</h1>
<dl class="facts">${facts.join("")}</dl>
${verdict(replay)}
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

function verdict({ complete, reasons, notes }: Replay): string {
  const remarks = notes.map((note) => `<p>${line(note)}</p>`).join("");
  if (complete)
    return `<div class="verdict"><p><strong>Complete.</strong> Every stored step could be read in full.</p>${remarks}</div>`;
  const items = reasons.map((reason) => `<li>${line(showReason(reason))}</li>`).join("");
  return `<div class="verdict incomplete"><p><strong>Not complete.</strong></p><ul>${items}</ul>${remarks}</div>`;
}

function approvals({ steps }: Replay): string {
  const asked = steps.flatMap((step) =>
    [...step.tasks, ...step.pending]
      .filter((task) => task.interrupts.some(({ relayed }) => !relayed))
      .map((task) => {
        const title = `${task.node ?? "Resumed"}${step.superseded ? " (superseded)" : ""}`;
        const link = `<a href="#step-${step.number}">step ${step.number}</a> · ${showTime(step.time)}`;
        return `<article><h3><bdi>${line(title)}</bdi><small>${link}</small></h3>${list(interruptEntries(task))}</article>`;
      }),
  );
  return asked.join("\n");
}

function passage({ step, dividers, title, entries }: Passage): string {
  const classes = `depth-${Math.min(step.depth, MAX_INDENTS)}${step.superseded ? " superseded" : ""}`;
  const aside = `<small>${showTime(step.time)} · ${line(step.checkpointId)}</small>`;
  const heading = `<h3><span class="number">${step.number}</span><bdi>${line(title)}</bdi>${aside}</h3>`;
  const before = dividers.map((divider) => `<p class="divider">${line(divider)}</p>`).join("");
  return `${before}<article id="step-${step.number}" class="${classes}">${heading}${list(entries)}</article>`;
}

function list(entries: Entry[]): string {
  const rows = entries.map(({ tone, label, text }) => {
    return `<div class="${tone}"><dt>${line(label)}</dt><dd>${escapeHtml(harmlessLines(text).join("\n"))}</dd></div>`;
  });
  return rows.length > 0 ? `<dl>${rows.join("\n")}</dl>` : "";
}

/** A user's text as one line of harmless HTML. */
export function line(text: string): string {
  return escapeHtml(printable(text));
}

function escapeHtml(text: string): string {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}
