import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { counted } from "../../src/base/text.js";
import type { Value } from "../../src/encodings/value.js";
import { changesBetween } from "../../src/replay/changes.js";
import type { TranscriptEntry } from "../../src/replay/describe-message.js";
import { valueEntries } from "../../src/replay/describe-steps.js";
import type { Change, State } from "../../src/replay/model.js";
import { isVector, showValue } from "../../src/replay/plain-text.js";
import { Icon } from "../ui/icon.js";
import { Empty, type Fact, Facts, Notice, Switch } from "../ui/parts.js";
import { LongUserText, UserText, When } from "../ui/text.js";
import { Line } from "./chat.js";
import { LongList } from "./long-list.js";
import { Pictures } from "./pictures.js";
import type { DescribedStep, StateCache, StepCursor } from "./steps.js";

const VIEWS = [
  ["changes", "Changes"],
  ["state", "State"],
  ["about", "About"],
] as const;

/** A heading, or a value under it. Only the rows in view are ever put into words. */
type Row = { heading: string; remark: string } | { channel: string; value: Value; sign?: "added" | "removed" };

export function Inspector({ states, link, ...cursor }: StepCursor & { states: StateCache; link: string }): JSX.Element {
  const [view, setView] = useState<(typeof VIEWS)[number][0]>("changes");
  const [since, setSince] = useState("");
  const described = cursor.steps[cursor.current - 1] as DescribedStep;
  const { step } = described;
  const base = cursor.steps[Number(since) - 1]?.step.number;

  const rows = useMemo(() => {
    if (view === "state") return stateRows(states.at(step.number));
    if (base === undefined) return step.changes.flatMap(changeRows);
    const [before, after] = [base, step.number].map((number) => new Map(Object.entries(states.at(number))));
    return changesBetween(before ?? new Map(), after ?? new Map()).flatMap(changeRows);
  }, [view, states, step, base]);

  return (
    <section class="pane inspector" aria-labelledby="inspector-title">
      <header>
        <h2 id="inspector-title">
          Step {step.number}{" "}
          <span class="muted">
            <UserText text={described.title} />
          </span>
        </h2>
        <CopyLink key={link} link={link} />
      </header>
      <div class="inspector-bar">
        <Switch label="What to show of this step" choices={VIEWS} value={view} onChange={setView} />
        {view === "changes" && (
          <label class="since">
            since step
            <input
              type="number"
              min={1}
              max={cursor.steps.length}
              value={since}
              placeholder={String(step.previous ?? "")}
              onInput={(event) => setSince(event.currentTarget.value)}
            />
          </label>
        )}
      </div>
      {!step.complete && <Notice tone="warn" title="The state at this step is not known in full." />}
      {view === "about" ? (
        <About {...cursor} />
      ) : rows.length === 0 ? (
        <Empty icon="check" title={view === "state" ? "The state is empty" : "Nothing changed"} />
      ) : (
        <LongList
          key={`${view} ${step.number} ${base}`}
          count={rows.length}
          estimate={64}
          row={(index) => <RowView row={rows[index] as Row} />}
          frame={{ role: "group", "aria-label": view === "state" ? "State" : "Changes" }}
        />
      )}
    </section>
  );
}

function stateRows(state: State): Row[] {
  return Object.entries(state).flatMap(([channel, value]): Row[] => [
    { heading: channel, remark: Array.isArray(value) ? counted(value.length, "item") : "" },
    ...itemsOf(value).map((item) => ({ channel, value: item })),
  ]);
}

function changeRows(change: Change): Row[] {
  const channel = change.path.join(".");
  const rows = (remark: string, removed: Value[], added: Value[]): Row[] => [
    { heading: channel, remark },
    ...removed.map((value): Row => ({ channel, value, sign: "removed" })),
    ...added.map((value): Row => ({ channel, value, sign: "added" })),
  ];
  switch (change.op) {
    case "set":
      if (change.before === undefined) return rows("set", [], itemsOf(change.after));
      return rows("replaced", itemsOf(change.before), itemsOf(change.after));
    case "remove":
      return rows("cleared", itemsOf(change.before), []);
    case "append":
      return rows("continued", [], [change.text]);
    case "splice": {
      const { added, removed } = change;
      const remarks = [removed.length > 0 && `${removed.length} removed`, added.length > 0 && `${added.length} added`];
      const asRows = (items: Value[]): Value[] => (isVector(items) ? [items] : items);
      return rows(remarks.filter(Boolean).join(", "), asRows(removed), asRows(added));
    }
  }
}

function itemsOf(value: Value): Value[] {
  return Array.isArray(value) && value.length > 0 && !isVector(value) ? value : [value];
}

function RowView({ row }: { row: Row }): JSX.Element {
  if ("heading" in row) {
    return (
      <h3 class="channel">
        <UserText text={row.heading} /> <span class="muted">{row.remark}</span>
      </h3>
    );
  }
  const show = (entry: TranscriptEntry, index: number): JSX.Element => (
    <div key={index}>
      {entry.tone === "data" ? (
        <>
          <LongUserText text={entry.text} code />
          <Pictures entry={entry} />
        </>
      ) : (
        <Line entry={entry} />
      )}
    </div>
  );
  return (
    <div class={`held ${row.sign ?? ""}`}>
      {row.sign && <span class="unseen">{row.sign}: </span>}
      {valueEntries(row.channel, row.value).map(show)}
    </div>
  );
}

function About({ steps, current, goTo }: StepCursor): JSX.Element {
  const { step } = steps[current - 1] as DescribedStep;
  const jump = (number: number | null): JSX.Element | null =>
    number === null ? null : (
      <button type="button" class="link" onClick={() => goTo(number)}>
        Step {number}
      </button>
    );
  const names = (list: string[]): JSX.Element | false => list.length > 0 && <UserText text={list.join(", ")} />;
  const facts: Fact[] = [
    ["Saved", <When key="time" time={step.time} exact />],
    ["What ran", names(step.nodes)],
    ["Still to run", names(step.next)],
    ["Follows", jump(step.previous)],
    ["Subgraph begun at", jump(step.calledFrom)],
    ["Went back to", jump(step.forkedFrom)],
    ["Branch", `${step.branch}${step.superseded ? ", left behind by a later one" : ""}`],
    ["Read from", step.generation === "live" ? "The live database" : `Archive ${step.generation}`],
    ["Checkpoint", names([step.checkpointId])],
    ...Object.entries(step.metadata).map(([key, value]): Fact => [`${key} (metadata)`, names([showValue(value)])]),
  ];
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: what scrolls must be reachable by keyboard.
    <section class="about" tabIndex={0} aria-label="About this step">
      <Facts facts={facts} />
    </section>
  );
}

function CopyLink({ link }: { link: string }): JSX.Element {
  const [copied, setCopied] = useState(false);
  const copy = (event: MouseEvent): void => {
    const { href } = event.currentTarget as HTMLAnchorElement;
    navigator.clipboard?.writeText(href).then(
      () => setCopied(true),
      // The click also follows the link, so it can still be copied from the address bar.
      (error: unknown) => console.warn("The link could not be copied", error),
    );
  };
  return (
    <a class="button small" href={link} onClick={copy} aria-live="polite">
      <Icon name={copied ? "check" : "link"} />
      {copied ? "Copied" : "Copy link"}
    </a>
  );
}
