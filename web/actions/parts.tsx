import type { ComponentChildren, JSX } from "preact";
import { useState } from "preact/hooks";
import { count } from "../format.js";
import { describePeriod, describeWhere, type PersonSelection } from "../selection.js";
import { useSession } from "../session.js";
import { Name } from "../ui/text.js";

const FIRST_SHOWN = 8;

/** A selection within a sentence: "every thread whose user_id is alice, in every schema". */
export function Chosen({ selection }: { selection: PersonSelection }): JSX.Element {
  const { where, schema } = selection;
  const period = describePeriod(selection);
  const several = useSession().schemas.length > 1;
  return (
    <>
      every thread whose <Name text={describeWhere(where)} />
      {period && ` and that was active ${period}`}
      {several && ", in "}
      {several && (schema === undefined ? "every schema" : <Name text={schema} />)}
      {several && schema !== undefined && " only"}
    </>
  );
}

interface SomeProps<T> {
  title: string;
  note?: string;
  items: T[];
  children(item: T): ComponentChildren;
}

/** A list that may be long, under a heading. Nothing if it is empty. */
export function Some<T>({ title, note, items, children }: SomeProps<T>): JSX.Element | null {
  const [whole, setWhole] = useState(false);
  if (items.length === 0) return null;
  return (
    <div class="some">
      <h3>{title}</h3>
      {note && <p class="muted fine">{note}</p>}
      <ul aria-label={title}>
        {items.slice(0, whole ? undefined : FIRST_SHOWN).map((item, at) => (
          <li key={at}>{children(item)}</li>
        ))}
      </ul>
      {items.length > FIRST_SHOWN && (
        <button type="button" class="link" aria-expanded={whole} onClick={() => setWhole(!whole)}>
          {whole ? "Show fewer" : `Show all ${count(items.length)}`}
        </button>
      )}
    </div>
  );
}
