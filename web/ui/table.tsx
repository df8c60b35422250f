import type { ComponentChildren, JSX } from "preact";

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
