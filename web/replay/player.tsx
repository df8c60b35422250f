import type { JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import type { Replay } from "../../src/replay/model.js";
import { href } from "../route.js";
import { Notice, Switch } from "../ui/parts.js";
import { Chat, type Cursor } from "./chat.js";
import { Inspector } from "./inspector.js";
import { Scrubber } from "./scrubber.js";
import { States } from "./states.js";
import { storyOf } from "./story.js";
import { Timeline } from "./timeline.js";

const PANES = [
  ["chat", "Conversation"],
  ["timeline", "Timeline"],
  ["inspector", "This step"],
] as const;
const KEYS: Record<string, number> = { ArrowLeft: -1, ArrowRight: 1 };
/** Browsers refuse an address that changes many times a second. */
const ADDRESS_DELAY_MS = 150;

/** A link names its step by checkpoint, which stays the same when older archives expire. */
export function Player({ replay, query }: { replay: Replay; query: URLSearchParams }): JSX.Element {
  const story = useMemo(() => storyOf(replay), [replay]);
  const states = useMemo(() => new States(replay.steps), [replay]);
  const asked = query.get("step");
  const linked = useMemo(() => replay.steps.find((step) => step.checkpointId === asked)?.number, [replay, asked]);
  const [moved, setMoved] = useState<{ query: URLSearchParams; step: number }>();
  const [pane, setPane] = useState<(typeof PANES)[number][0]>("chat");

  const hasMoved = moved?.query === query;
  const within = (step: number): number => Math.min(Math.max(step, 1), story.length);
  const opening = linked ?? story.length;
  const current = within(hasMoved ? moved.step : opening);
  const cursor: Cursor = { story, current, goTo: (step) => setMoved({ query, step: within(step) }) };
  const link = href("replay", {
    thread: replay.threadId,
    schema: replay.schema,
    step: replay.steps[current - 1]?.checkpointId,
  });

  useEffect(() => {
    if (!hasMoved) return;
    const from = location.hash;
    const timer = setTimeout(() => location.hash === from && history.replaceState(null, "", link), ADDRESS_DELAY_MS);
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
  }, [query, opening, story]);

  return (
    <>
      {asked !== null && linked === undefined && !hasMoved && (
        <Notice tone="warn" title="The step in this link is not in the thread. The last step is shown instead." />
      )}
      <div class={`player show-${pane}`}>
        <Scrubber {...cursor} />
        <Switch label="Part of the replay" choices={PANES} value={pane} onChange={setPane} />
        <Timeline {...cursor} />
        <Chat {...cursor} />
        <Inspector {...cursor} states={states} link={link} />
      </div>
    </>
  );
}
