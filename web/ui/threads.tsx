import type { JSX } from "preact";
import { counted, HOW_TO_FREE_NEWEST_STATE, printable } from "../../src/base/text.js";
import type { Thread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { count, sentence } from "../base/format.js";
import { href } from "../base/route.js";
import { describePeriod, describeWhere, type PersonSelection, type Where } from "../base/selection.js";
import { useSession } from "../base/session.js";
import { Badge, type Column, FoldedList, Notice, Table, type TableProps, type Tone } from "./parts.js";
import { UserText } from "./text.js";

export type ThreadName = Pick<Thread, "schema" | "threadId">;

/** The link always names the schema, since another schema may have a thread of the same id. */
export function ReplayLink({ threadId, schema }: { threadId: string; schema: string | null }): JSX.Element {
  return (
    <a class="thread-link" href={href("replay", { thread: threadId, schema })}>
      <UserText text={threadId} />
    </a>
  );
}

/** "in SCHEMA", to follow a thread's id. Empty on a server with one schema. */
export function InSchema({ schema }: { schema: string | null | undefined }): JSX.Element | null {
  if (useSession().schemas.length < 2 || !schema) return null;
  return (
    <span class="muted">
      {" in "}
      <UserText text={schema} />
    </span>
  );
}

/** The threads that a download lacks, each with why. */
export function FailedThreads({
  title,
  threads,
}: {
  title: string;
  threads: (ThreadName & { message: string })[];
}): JSX.Element {
  return (
    <FoldedList title={title} items={threads}>
      {({ threadId, schema, message }) => (
        <>
          <UserText text={threadId} />
          <InSchema schema={schema} />
          <div class="muted fine">
            <UserText text={sentence(message)} />
          </div>
        </>
      )}
    </FoldedList>
  );
}

/** On a server with several schemas, the row's schema is the second column. */
export function SchemaTable<T extends { schema: string }>({ columns, ...table }: TableProps<T>): JSX.Element {
  const column: Column<T> = { title: "Schema", cell: ({ schema }) => <UserText text={schema} /> };
  return <Table {...table} columns={useSession().schemas.length > 1 ? columns.toSpliced(1, 0, column) : columns} />;
}

/** Every value that each key has had, each leading to that person's page. */
export function Labels({ thread: { labels, owners } }: { thread: Thread }): JSX.Element {
  const given = Object.entries(labels).filter(([, values]) => values.length > 0);
  return (
    <div class="muted fine tags">
      {given.map(([key, values]) => (
        <span key={key}>
          <UserText text={key} />:{" "}
          {values.map((value, at) => (
            <span key={value}>
              {at > 0 && ", "}
              <a href={href("person", { key, value })}>
                <UserText text={value} />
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

/** Warns, beside a list that was chosen by label, of the threads that lack the label. */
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

export const STATE_NAMES: Record<Thread["state"], string> = {
  finished: "Finished",
  waiting: "Waiting for a person",
  failed: "Failed",
  stopped: "Stopped midway",
  unknown: "Unknown",
};

export const STATUSES: Record<Thread["status"], [name: string, tone: Tone]> = {
  live: ["Live", "good"],
  archived: ["Archived", "info"],
  trimmed: ["History archived", "info"],
  forgotten: ["Deleted by its user", "plain"],
};

/** For the journal: a link to a thread's replay, which shows the schema only if it is not the server's first. */
export function ThreadLink({ threadId, schema }: { threadId: string; schema: string | null }): JSX.Element {
  const [usual, ...others] = useSession().schemas;
  const elsewhere = schema && schema !== usual ? schema : undefined;
  return (
    <>
      <a
        class="thread-link"
        href={href("replay", { thread: threadId, schema: others.length > 0 ? schema : elsewhere })}
      >
        <UserText text={threadId} />
      </a>
      {elsewhere && (
        <span class="muted">
          {" in "}
          <UserText text={elsewhere} />
        </span>
      )}
    </>
  );
}

export function ThreadBadges({ thread }: { thread: Thread }): JSX.Element {
  const [name, tone] = STATUSES[thread.status];
  return (
    <>
      <Badge tone={tone}>{name}</Badge>
      {thread.held && (
        <Badge tone="warn" icon="lock">
          On hold
        </Badge>
      )}
      {thread.damaged && (
        <Badge tone="bad" icon="warning">
          Damaged
        </Badge>
      )}
    </>
  );
}

export function describeRemoval(archived: number, trimmed: number): string {
  if (trimmed === 0) return "All whole";
  return `${count(archived - trimmed)} whole, ${count(trimmed)} keeping ${trimmed === 1 ? "its" : "their"} newest state`;
}

export function describeFreed(freed: number, all: number): string {
  return freed < all ? `${formatSize(freed)} of ${formatSize(all)}` : formatSize(freed);
}

export function TrimNotice(): JSX.Element {
  return (
    <Notice tone="info" title="Some threads keep their newest state, so that their users can carry on">
      <p>
        {HOW_TO_FREE_NEWEST_STATE.split("`").map((part, at) => (at % 2 === 1 ? <code key={at}>{part}</code> : part))}
      </p>
    </Notice>
  );
}

/** A selection within a sentence: "every thread whose user_id is alice, in every schema". */
export function SelectionText({ selection }: { selection: PersonSelection }): JSX.Element {
  const { where, schema } = selection;
  const period = describePeriod(selection);
  const several = useSession().schemas.length > 1;
  return (
    <>
      every thread whose <UserText text={describeWhere(where)} />
      {period && ` and that was active ${period}`}
      {several && ", in "}
      {several && (schema === undefined ? "every schema" : <UserText text={schema} />)}
      {several && schema !== undefined && " only"}
    </>
  );
}
