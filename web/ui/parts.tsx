import type { ComponentChildren, JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { count } from "../base/format.js";
import { Icon, type IconName } from "./icon.js";

export type Tone = "plain" | "info" | "good" | "warn" | "bad";

interface Parent {
  children?: ComponentChildren;
}

const TONE_ICONS: Record<Tone, IconName> = {
  plain: "info",
  info: "info",
  good: "check",
  warn: "warning",
  bad: "warning",
};

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · coldthread`;
  }, [title]);
}

export function PageHead({ title, lead, children }: Parent & { title: string; lead: string }): JSX.Element {
  useTitle(title);
  return (
    <header class="page-head">
      <div>
        <h1>{title}</h1>
        <p class="muted">{lead}</p>
      </div>
      <div class="buttons">{children}</div>
    </header>
  );
}

export function Card({ title, aside, children }: Parent & { title: string; aside?: ComponentChildren }): JSX.Element {
  return (
    <section class="card">
      <header>
        <h2>{title}</h2>
        {aside}
      </header>
      {children}
    </section>
  );
}

export function Figure({ label, value, children }: Parent & { label: string; value: ComponentChildren }): JSX.Element {
  return (
    <div class="card figure">
      <dt>{label}</dt>
      <dd class="value">{value}</dd>
      <dd class="muted">{children}</dd>
    </div>
  );
}

export function Badge({ tone = "plain", icon, children }: Parent & { tone?: Tone; icon?: IconName }): JSX.Element {
  return (
    <span class={`badge ${tone}`}>
      {icon && <Icon name={icon} />}
      {children}
    </span>
  );
}

export function Notice(props: Parent & { tone: Tone; title: string; action?: ComponentChildren }): JSX.Element {
  return (
    <div class={`notice ${props.tone}`}>
      <Icon name={TONE_ICONS[props.tone]} />
      <div>
        <strong>{props.title}</strong>
        {props.children}
      </div>
      {props.action}
    </div>
  );
}

export function Empty({ icon, title, children }: Parent & { icon: IconName; title: string }): JSX.Element {
  return (
    <div class="empty">
      <Icon name={icon} />
      <strong>{title}</strong>
      <p>{children}</p>
    </div>
  );
}

export function Loading({ what }: { what: string }): JSX.Element {
  return (
    <div class="empty loading" role="status">
      <span class="spinner" />
      {what}…
    </div>
  );
}

export type Fact = [label: string, value: ComponentChildren];

/** Leaves out the facts that have no value. */
export function Facts({ facts }: { facts: Fact[] }): JSX.Element {
  const known = facts.filter(([, value]) => value !== undefined && value !== null && value !== false && value !== "");
  return (
    <dl class="facts">
      {known.map(([label, value]) => (
        <div key={label}>
          <dt>{printable(label)}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

interface SwitchProps<T> {
  label: string;
  choices: readonly (readonly [value: T, label: string])[];
  value: T;
  onChange(value: NoInfer<T>): void;
}

export function Switch<T extends string>({ label, choices, value, onChange }: SwitchProps<T>): JSX.Element {
  return (
    <fieldset class="switch" aria-label={label}>
      {choices.map(([choice, text]) => (
        <button type="button" key={choice} aria-pressed={choice === value} onClick={() => onChange(choice)}>
          {text}
        </button>
      ))}
    </fieldset>
  );
}

export interface Column<T> {
  title: string;
  cell(row: T): ComponentChildren;
  /** `main` takes the spare width; `action` has a heading only for screen readers. */
  kind?: "main" | "number" | "action";
}

export interface TableProps<T> {
  label: string;
  columns: Column<T>[];
  rows: T[];
}

/** On a narrow screen each row becomes a small card. */
export function Table<T>({ label, columns, rows }: TableProps<T>): JSX.Element {
  return (
    <table aria-label={label}>
      <thead>
        <tr>
          {columns.map(({ title, kind }) => (
            <th key={title} scope="col" class={kind}>
              <span class={kind === "action" ? "unseen" : undefined}>{title}</span>
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row, index) => (
          <tr key={index}>
            {columns.map(({ title, kind, cell }) => (
              <td key={title} class={kind} data-title={title}>
                <div>{cell(row)}</div>
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

interface FoldedListProps<T> {
  title: string;
  note?: string;
  items: T[];
  children(item: T): ComponentChildren;
}

/** A list that may be long, under a heading. Nothing if it is empty. */
export function FoldedList<T>({ title, note, items, children }: FoldedListProps<T>): JSX.Element | null {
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

const FIRST_SHOWN = 8;
