import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { printableLines } from "../../src/replay/plain-text.js";
import { count, dateAndTime, relative, sentence } from "../base/format.js";

const FOLDS = { prose: { characters: 1500, lines: 20 }, code: { characters: 240, lines: 8 } };

/** Someone else's text on one line. It cannot reorder the words around it. */
export function UserText({ text }: { text: string }): JSX.Element {
  return <bdi class="name">{text === "" ? "(empty)" : printable(text)}</bdi>;
}

/** Someone else's text at any length. A long one is folded until asked for. */
export function LongUserText({ text, code = false }: { text: string; code?: boolean }): JSX.Element {
  const [whole, setWhole] = useState(false);
  const { characters, lines } = FOLDS[code ? "code" : "prose"];
  const start = text
    .slice(0, characters)
    .replace(/\p{Cs}$/u, "")
    .split("\n", lines)
    .join("\n");
  const long = start.length < text.trimEnd().length;
  return (
    <>
      <div class={code ? "prose code" : "prose"} dir={code ? "ltr" : "auto"}>
        {printableLines(long && !whole ? `${start}…` : text).join("\n")}
      </div>
      {long && (
        <button type="button" class="link" aria-expanded={whole} onClick={() => setWhole(!whole)}>
          {whole ? "Show less" : `Show all ${count(text.length)} characters`}
        </button>
      )}
    </>
  );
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

/** The server's account of a failure. */
export function ErrorMessage({ message }: { message: string }): JSX.Element {
  return <UserText text={sentence(message)} />;
}
