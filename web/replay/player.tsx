import type { ComponentChildren, JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { counted, printable } from "../../src/base/text.js";
import type { Replay } from "../../src/replay/model.js";
import { count } from "../base/format.js";
import { href } from "../base/route.js";
import { Icon, type IconName } from "../ui/icon.js";
import { Notice, Switch } from "../ui/parts.js";
import { UserText } from "../ui/text.js";
import { Chat } from "./chat.js";
import { FindBar, type Found, findIn, Marked, nearestOccurrence, type Occurrence } from "./find.js";
import { Inspector } from "./inspector.js";
import { LongList } from "./long-list.js";
import { type DescribedStep, MARK_NAMES, type Mark, StateCache, type StepCursor, stepsForPlayer } from "./steps.js";

const PANES = [
  ["chat", "Conversation"],
  ["timeline", "Timeline"],
  ["inspector", "This step"],
] as const;
const KEYS: Record<string, number> = { ArrowLeft: -1, ArrowRight: 1 };
/** Browsers refuse an address that changes many times a second. */
const ADDRESS_DELAY_MS = 150;

/** The words in the find field, for the address `query`, and the occurrence that was gone to last. */
interface Finding {
  query: URLSearchParams;
  text: string;
  found: Found;
  at: Occurrence | undefined;
}

/** A link names its step by checkpoint, which stays the same when older archives expire. It may name words to find there. */
export function Player({ replay, query }: { replay: Replay; query: URLSearchParams }): JSX.Element {
  const steps = useMemo(() => stepsForPlayer(replay), [replay]);
  const states = useMemo(() => new StateCache(replay.steps), [replay]);
  const asked = query.get("step");
  const linked = useMemo(() => replay.steps.find((step) => step.checkpointId === asked)?.number, [replay, asked]);
  const [moved, setMoved] = useState<{ query: URLSearchParams; step: number }>();
  const [pane, setPane] = useState<(typeof PANES)[number][0]>("chat");

  const hasMoved = moved?.query === query;
  const within = (step: number): number => Math.min(Math.max(step, 1), steps.length);
  const findText = (text: string): Found =>
    findIn(
      steps.map(({ step, entries }) => ({ step: step.number, entries })),
      text,
    );
  const linkedFind = useMemo((): Finding => {
    const text = query.get("find") ?? "";
    const found = findText(text);
    return { query, text, found, at: nearestOccurrence(found, linked ?? 1) };
  }, [steps, query, linked]);
  const [typedFind, setFind] = useState<Finding>();
  const finding = typedFind?.query === query ? typedFind : linkedFind;
  const opening = linked ?? (asked === null ? linkedFind.at?.step : undefined) ?? steps.length;
  const current = within(hasMoved ? moved.step : opening);
  const cursor: StepCursor = { steps, current, goTo: (step) => setMoved({ query, step: within(step) }) };
  const link = href("replay", {
    thread: replay.threadId,
    schema: replay.schema,
    step: replay.steps[current - 1]?.checkpointId,
  });

  const occurrence = finding.at?.step === current ? finding.at : undefined;
  const marked = useMemo(() => ({ spans: finding.found.spans, current: occurrence }), [finding, occurrence]);
  const goToOccurrence = (next: Finding): void => {
    setFind(next);
    if (!next.at) return;
    cursor.goTo(next.at.step);
    setPane("chat");
  };
  const onText = (text: string): void => {
    const found = findText(text);
    goToOccurrence({ query, text, found, at: nearestOccurrence(found, current) });
  };
  const onMove = (by: 1 | -1): void => {
    const { occurrences } = finding.found;
    const next = occurrence && occurrences.at((occurrences.indexOf(occurrence) + by) % occurrences.length);
    goToOccurrence({ ...finding, at: next ?? nearestOccurrence(finding.found, current, by) });
  };

  useEffect(() => {
    if (!hasMoved) return;
    const from = location.hash;
    const timer = setTimeout(
      () => location.hash === from && history.replaceState(history.state, "", link),
      ADDRESS_DELAY_MS,
    );
    return () => clearTimeout(timer);
  }, [hasMoved, link]);

  useEffect(() => {
    const onKey = (event: KeyboardEvent): void => {
      const by = KEYS[event.key];
      const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
      if (!by || modified || (event.target as Element).closest("input:not([type=checkbox]), textarea, select, dialog"))
        return;
      event.preventDefault();
      setMoved((last) => ({ query, step: within((last?.query === query ? last.step : opening) + by) }));
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, [query, opening, steps]);

  return (
    <>
      {asked !== null && linked === undefined && !hasMoved && (
        <Notice tone="warn" title="The step in this link is not in the thread. The last step is shown instead." />
      )}
      <div class={`player show-${pane}`}>
        <Scrubber {...cursor}>
          <FindBar text={finding.text} found={finding.found} current={occurrence} onText={onText} onMove={onMove} />
        </Scrubber>
        <Switch label="Part of the replay" choices={PANES} value={pane} onChange={setPane} />
        <Timeline {...cursor} />
        <Marked.Provider value={marked}>
          <Chat {...cursor} />
        </Marked.Provider>
        <Inspector {...cursor} states={states} link={link} />
      </div>
    </>
  );
}

const NOTABLE: Mark[] = ["branch", "question", "error"];
/** Marks that are closer than one part in this many are drawn as one. */
const RESOLUTION = 400;

function Scrubber({ steps, current, goTo, children }: StepCursor & { children: ComponentChildren }): JSX.Element {
  const last = steps.length;
  const ticks = useMemo(() => NOTABLE.map((mark) => ({ mark, path: ticksOf(steps, mark) })), [steps]);
  const notable = useMemo(() => steps.filter(({ mark }) => NOTABLE.includes(mark)), [steps]);
  const nextNotable = notable.find(({ step }) => step.number > current) ?? notable[0];

  const move = (icon: IconName, label: string, target: number): JSX.Element => (
    <button
      type="button"
      class="square"
      aria-label={label}
      title={label}
      aria-disabled={target === current || target < 1 || target > last}
      onClick={() => goTo(target)}
    >
      <Icon name={icon} />
    </button>
  );

  return (
    <div class="scrubber">
      <div class="moves">
        {move("first", "First step", 1)}
        {move("left", "Previous step", current - 1)}
        {move("right", "Next step", current + 1)}
        {move("last", "Last step", last)}
      </div>
      <div class="track">
        <svg viewBox={`0 0 ${RESOLUTION} 1`} preserveAspectRatio="none" aria-hidden="true">
          {ticks.map(({ mark, path }) => (
            <path key={mark} class={mark} d={path} />
          ))}
        </svg>
        <input
          type="range"
          min={1}
          max={last}
          value={current}
          aria-label="Step"
          aria-valuetext={`Step ${current} of ${last}: ${printable(steps[current - 1]?.title ?? "")}`}
          onInput={(event) => goTo(event.currentTarget.valueAsNumber)}
        />
      </div>
      <span class="position" role="status">
        Step {count(current)} of {count(last)}
      </span>
      {nextNotable && (
        <button
          type="button"
          class="small"
          title="Go to the next approval, error or branch"
          onClick={() => goTo(nextNotable.step.number)}
        >
          Next key moment
        </button>
      )}
      {children}
    </div>
  );
}

function ticksOf(steps: DescribedStep[], mark: Mark): string {
  const positions = steps.flatMap((described, index) =>
    described.mark === mark ? Math.round((RESOLUTION * index) / Math.max(1, steps.length - 1)) : [],
  );
  return [...new Set(positions)].map((position) => `M${position} 0v1`).join("");
}

const PAGE = 10;
const MAX_INDENTS = 3;

function Timeline({ steps, current, goTo }: StepCursor): JSX.Element {
  const moves: Record<string, number> = {
    ArrowUp: current - 1,
    ArrowDown: current + 1,
    PageUp: current - PAGE,
    PageDown: current + PAGE,
    Home: 1,
    End: steps.length,
  };
  const onKeyDown = (event: KeyboardEvent): void => {
    const target = moves[event.key];
    if (target === undefined) return;
    event.preventDefault();
    goTo(target);
  };

  const row = (index: number): JSX.Element => {
    const { step, title, mark } = steps[index] as DescribedStep;
    return (
      // biome-ignore lint/a11y/useKeyWithClickEvents lint/a11y/useFocusableInteractive: the list has the focus and the keys.
      <div
        id={`step-${step.number}`}
        role="option"
        aria-selected={step.number === current}
        aria-posinset={step.number}
        aria-setsize={steps.length}
        class={`step depth-${Math.min(step.depth, MAX_INDENTS)}${step.superseded ? " superseded" : ""}`}
        onClick={() => goTo(step.number)}
      >
        <span class="step-number">{step.number}</span>
        <span class={`dot ${mark}`} />
        <UserText text={title} />
        <span class="step-kind">{step.complete ? MARK_NAMES[mark] : "Incomplete"}</span>
      </div>
    );
  };

  return (
    <section class="pane timeline" aria-labelledby="timeline-title">
      <header>
        <h2 id="timeline-title">Timeline</h2>
        <span class="muted">{counted(steps.length, "step")}</span>
      </header>
      <LongList
        count={steps.length}
        estimate={32}
        current={current - 1}
        row={row}
        frame={{ role: "listbox", "aria-label": "Steps", "aria-activedescendant": `step-${current}`, onKeyDown }}
      />
    </section>
  );
}
