import type { JSX } from "preact";
import { counted, printable } from "../../src/base/text.js";
import type { Thread } from "../../src/server/api/index.js";
import { href } from "../route.js";
import type { Where } from "../selection.js";
import { useSession } from "../session.js";
import { Notice } from "./parts.js";
import { type Column, Table, type TableProps } from "./table.js";
import { Name } from "./text.js";

export type Address = Pick<Thread, "schema" | "threadId">;

/** The address always has the schema, since another one may have a thread of the same id. */
export function ReplayLink({ threadId, schema }: { threadId: string; schema: string | null }): JSX.Element {
  return (
    <a class="thread-link" href={href("replay", { thread: threadId, schema })}>
      <Name text={threadId} />
    </a>
  );
}

/** For after a thread's id. Nothing on a server with one schema. */
export function InSchema({ schema }: { schema: string | null | undefined }): JSX.Element | null {
  if (useSession().schemas.length < 2 || !schema) return null;
  return (
    <span class="muted">
      {" in "}
      <Name text={schema} />
    </span>
  );
}

/** On a server with several schemas, the row's schema is the second column. */
export function SchemaTable<T extends { schema: string }>({ columns, ...table }: TableProps<T>): JSX.Element {
  const column: Column<T> = { title: "Schema", cell: ({ schema }) => <Name text={schema} /> };
  return <Table {...table} columns={useSession().schemas.length > 1 ? columns.toSpliced(1, 0, column) : columns} />;
}

/** Every value that each key has had, each leading to that person's page. */
export function Labels({ thread: { labels, owners } }: { thread: Thread }): JSX.Element {
  const given = Object.entries(labels).filter(([, values]) => values.length > 0);
  return (
    <div class="muted fine tags">
      {given.map(([key, values]) => (
        <span key={key}>
          <Name text={key} />:{" "}
          {values.map((value, at) => (
            <span key={value}>
              {at > 0 && ", "}
              <a href={href("person", { key, value })}>
                <Name text={value} />
              </a>
              {!owners[key]?.includes(value) && " (took part)"}
            </span>
          ))}
        </span>
      ))}
    </div>
  );
}

export function describeUnlabelled(count: number, where: Where): string {
  const keys = Object.keys(where).map(printable).join(" or ");
  return `${counted(count, "thread")} ${count === 1 ? "has" : "have"} no ${keys}, and could not be judged`;
}

/** Goes with every list that labels chose. */
export function Unlabelled({ count, where }: { count: number | null | undefined; where: Where }): JSX.Element | null {
  const { may } = useSession();
  if (!count) return null;
  return (
    <Notice tone="warn" title={describeUnlabelled(count, where)}>
      <p>
        Such a thread may be this person's, but no list, hold, export or erasure by label includes it.{" "}
        {may("read") && (
          <>
            <a href={href("threads", { by: "text" })}>Search the conversations</a> for the person's name or number, and
            handle what you find one by one.{" "}
          </>
        )}
        Labelling the threads puts this right.
      </p>
      <details class="fine">
        <summary>For whoever runs coldthread</summary>
        Wrap the application's saver, which records the labels of each run. For the threads that are already there, set{" "}
        <code>labels.table</code> or <code>labels.idPattern</code>, then run <code>coldthread reindex</code>.
      </details>
    </Notice>
  );
}
