import type { ComponentChildren, JSX } from "preact";
import { printable } from "../../src/base/text.js";
import { go, href } from "../base/route.js";
import { useSession } from "../base/session.js";

const DAY_MS = 86_400_000;

interface Props {
  page: string;
  query: URLSearchParams;
  /** The first row, which ends in the button. */
  lead: ComponentChildren;
  /** For a list that cannot be narrowed to a period. */
  noPeriod?: boolean;
  children?: ComponentChildren;
}

/** Filters live in the address, so that a list can be linked to and gone back to. */
export function Filters({ page, query, lead, noPeriod, children }: Props): JSX.Element {
  const { schemas } = useSession();
  const apply = (event: Event): void => {
    event.preventDefault();
    const filled = [...new FormData(event.currentTarget as HTMLFormElement)].filter(([, value]) => value !== "");
    go(page, Object.fromEntries(filled) as Record<string, string>);
  };
  const applyChoice = (event: Event): void => {
    if ((event.target as Element).matches("[data-applies]")) apply(event);
  };
  return (
    <search>
      <form class="filters" onSubmit={apply} onChange={applyChoice}>
        <div class="lead">
          {lead}
          <button type="submit" class="primary">
            Search
          </button>
        </div>
        <div class="more">
          {schemas.length > 1 && (
            <SelectFilter
              label="Schema"
              name="schema"
              query={query}
              choices={[["", "All"], ...schemas.map((name) => [name, name])]}
            />
          )}
          {children}
          {!noPeriod && <TextFilter label="From" name="from" type="date" query={query} />}
          {!noPeriod && <TextFilter label="To" name="to" type="date" query={query} />}
          {query.size > 0 && (
            <a class="button quiet" href={href(page)}>
              Clear
            </a>
          )}
        </div>
      </form>
    </search>
  );
}

interface FieldProps {
  label: string;
  name: string;
  query: URLSearchParams;
}

/** Sets a field from the address when that changes, and otherwise leaves what is being typed alone. */
function setFromQuery(
  query: URLSearchParams,
  name: string,
): (field: HTMLInputElement | HTMLSelectElement | null) => void {
  return (field) => {
    if (!field || field.dataset.query === `${query}`) return;
    field.dataset.query = `${query}`;
    field.value = query.get(name) ?? "";
    if (field instanceof HTMLSelectElement && field.selectedIndex < 0) field.selectedIndex = 0;
  };
}

export function TextFilter({ label, name, query, type }: FieldProps & { type?: "date" }): JSX.Element {
  return (
    <label class="field">
      {label}
      <input type={type as "date"} name={name} ref={setFromQuery(query, name)} autocomplete="off" dir="auto" />
    </label>
  );
}

interface ChoiceProps extends FieldProps {
  choices: string[][];
  /** For a choice that means nothing until something is typed: it waits for the button. */
  waits?: boolean;
  onChoose?(value: string): void;
}

export function SelectFilter({ label, name, query, choices, waits, onChoose }: ChoiceProps): JSX.Element {
  return (
    <label class="field">
      {label}
      <select
        name={name}
        ref={setFromQuery(query, name)}
        data-applies={!waits || undefined}
        onChange={(event) => onChoose?.(event.currentTarget.value)}
      >
        {choices.map(([value, text = ""]) => (
          <option key={value} value={value}>
            {printable(text)}
          </option>
        ))}
      </select>
    </label>
  );
}

/** Chooses a list's order. `usual` names the one that it has otherwise, and `date` the date to sort by. */
export function OrderFilter({
  query,
  usual,
  date,
}: {
  query: URLSearchParams;
  usual: string;
  date: string;
}): JSX.Element {
  const choices = [
    ["", usual],
    ["newest", `${date}, newest first`],
    ["oldest", `${date}, oldest first`],
  ];
  return <SelectFilter label="Sort by" name="order" query={query} choices={choices} />;
}

export function orderOf(query: URLSearchParams): "newest" | "oldest" | undefined {
  return (["newest", "oldest"] as const).find((order) => order === query.get("order"));
}

export function queryValue(query: URLSearchParams, name: string): string | undefined {
  return query.get(name) ?? undefined;
}

/** Both days count, in UTC. The server's `until` leaves its own moment out. */
export function periodOf(query: URLSearchParams): { since: string | undefined; until: string | undefined } {
  const end = new Date(Date.parse(query.get("to") ?? "") + DAY_MS);
  return {
    since: queryValue(query, "from"),
    until: Number.isNaN(end.getTime()) ? queryValue(query, "to") : end.toISOString(),
  };
}
