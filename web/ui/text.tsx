import type { ComponentChildren, JSX } from "preact";
import { useState } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { printableLines } from "../../src/replay/plain-text.js";
import type { Span } from "../../src/replay/search-text.js";
import { count, dateAndTime, relative, sentence } from "../base/format.js";

const FOLDS = { prose: { characters: 1500, lines: 20 }, code: { characters: 240, lines: 8 } };

/** Someone else's text on one line. It cannot reorder the words around it. */
export function UserText({ text, spans = [] }: { text: string; spans?: Span[] | undefined }): JSX.Element {
  return <bdi class="name">{text === "" ? "(empty)" : withMarks(text, printable, spans)}</bdi>;
}

interface LongUserTextProps {
  text: string;
  code?: boolean;
  /** The parts to mark, and the one among them that must not be folded away. */
  spans?: Span[] | undefined;
  current?: Span | undefined;
}

/** Someone else's text at any length. A long one is folded until asked for. */
export function LongUserText({ text, code = false, spans = [], current }: LongUserTextProps): JSX.Element {
  const [chosen, choose] = useState<{ whole: boolean; current: Span | undefined }>();
  const { characters, lines } = FOLDS[code ? "code" : "prose"];
  const start = text
    .slice(0, characters)
    .replace(/\p{Cs}$/u, "")
    .split("\n", lines)
    .join("\n");
  const long = start.length < text.trimEnd().length;
  const whole = current && chosen?.current !== current ? true : (chosen?.whole ?? false);
  const folded = long && !whole;
  return (
    <>
      <div class={code ? "prose code" : "prose"} dir={code ? "ltr" : "auto"}>
        {withMarks(folded ? start : text, (part) => printableLines(part).join("\n"), spans, current)}
        {folded && "…"}
      </div>
      {long && (
        <button type="button" class="link" aria-expanded={whole} onClick={() => choose({ whole: !whole, current })}>
          {whole ? "Show less" : `Show all ${count(text.length)} characters`}
        </button>
      )}
    </>
  );
}

function withMarks(text: string, show: (part: string) => string, spans: Span[], current?: Span): ComponentChildren[] {
  const parts: ComponentChildren[] = [];
  let done = 0;
  for (const span of spans.filter(([start]) => start < text.length)) {
    const mark = <mark class={span === current ? "current" : undefined}>{show(text.slice(...span))}</mark>;
    parts.push(show(text.slice(done, span[0])), mark);
    done = span[1];
  }
  return [...parts, show(text.slice(done))];
}

export function When({ time, exact = false }: { time: string | null | undefined; exact?: boolean }): JSX.Element {
  if (!time) return <span class="muted">Not recorded</span>;
  return (
    <time dateTime={time} title={exact ? relative(time) : dateAndTime(time)}>
      {exact ? dateAndTime(time) : relative(time)}
    </time>
  );
}

export function WhenAndWho({ time, actor }: { time: string; actor: string }): JSX.Element {
  return (
    <>
      <When time={time} />
      <div class="muted fine">
        by <UserText text={actor} />
      </div>
    </>
  );
}

/** The server's account of a failure, with the commands that it suggests set as code. */
export function ErrorMessage({ message }: { message: string }): JSX.Element {
  const parts = printable(sentence(message)).split(/`(coldthread [^`]+)`/);
  return <bdi class="name">{parts.map((part, at) => (at % 2 === 1 ? <code key={at}>{part}</code> : part))}</bdi>;
}
