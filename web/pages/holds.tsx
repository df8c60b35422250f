import type { JSX } from "preact";
import type { Hold, ResponseOf } from "../../src/server/api/index.js";
import { printable } from "../../src/text.js";
import { ActionButton } from "../actions/dialog.js";
import { ERASE_PENDING, withdraw } from "../actions/erase.js";
import { describeFilter, holdAny, release } from "../actions/holds.js";
import { call } from "../api/client.js";
import { useLoad, usePages } from "../api/use-load.js";
import { capital, day } from "../format.js";
import { go, href } from "../route.js";
import { useSession } from "../session.js";
import { given } from "../ui/filters.js";
import { Loaded, Paged } from "../ui/loaded.js";
import { Card, Empty, PageHead } from "../ui/parts.js";
import { type Column, Table } from "../ui/table.js";
import { By, Name } from "../ui/text.js";
import { ThreadLink } from "../ui/thread-link.js";

type Pending = ResponseOf<"pendingErasures">;

const HOLD_COLUMNS: Column<Hold>[] = [
  {
    title: "Case",
    cell: (hold) => (
      <a href={href("holds", { schema: hold.schema, case: hold.case })}>
        <Name text={hold.case} />
      </a>
    ),
  },
  {
    title: "Covers",
    cell: ({ threadId, schema, filter, filterId }) => (
      <>
        {threadId === null ? <Name text={capital(describeFilter(filter))} /> : <ThreadLink {...{ threadId, schema }} />}
        {filterId !== null && <div class="muted fine">as part of a wider hold</div>}
      </>
    ),
  },
  { title: "Reason", kind: "main", cell: ({ reason }) => <Name text={reason} /> },
  { title: "Placed", cell: ({ placedAt, placedBy }) => <By time={placedAt} actor={placedBy} /> },
  {
    title: "Action",
    kind: "action",
    cell: (hold) => hold.filterId === null && <ActionButton action={release(hold)} look="small" />,
  },
];

const WAITING_COLUMNS: Column<Pending["waiting"][number]>[] = [
  { title: "Thread", cell: (request) => <ThreadLink {...request} /> },
  { title: "Case", cell: (request) => request.case && <Name text={request.case} /> },
  { title: "Reason", kind: "main", cell: ({ reason }) => <Name text={reason} /> },
  { title: "Asked for", cell: ({ requestedAt, requestedBy }) => <By time={requestedAt} actor={requestedBy} /> },
  { title: "Action", kind: "action", cell: (request) => <ActionButton action={withdraw(request)} look="small" /> },
];

const UNFINISHED_COLUMNS: Column<Pending["unfinished"][number]>[] = [
  { title: "Erased, with files still in storage", kind: "main", cell: ({ digest }) => <code>{digest}</code> },
  { title: "Begun", cell: ({ erasedAt }) => day(erasedAt) },
  { title: "Storage locked until", cell: ({ lockedUntil }) => lockedUntil && day(lockedUntil) },
];

export function HoldsTable({ holds }: { holds: Hold[] }): JSX.Element {
  return <Table label="Holds" columns={HOLD_COLUMNS} rows={holds} />;
}

export function Holds({ query }: { query: URLSearchParams }): JSX.Element {
  const session = useSession();
  const [ofCase, schema = session.schemas[0] ?? ""] = [given(query, "case"), given(query, "schema")];
  const schemas = session.schemas.map((name) => [name, printable(name)] as const);
  const holds = usePages(`${query}`, (cursor, signal) =>
    call("holds", { query: { schema, case: ofCase, cursor, limit: 25 }, signal }),
  );
  const pending = useLoad("pending", (signal) => call("pendingErasures", { signal }));
  const anyPending = pending.data !== undefined && pending.data.waiting.length + pending.data.unfinished.length > 0;
  const noHolds = (
    <Empty icon="lock" title="No hold is in force">
      Place one here, or from a thread's own page.
    </Empty>
  );
  return (
    <>
      <PageHead title="Holds" lead="A thread on legal hold cannot be erased or expired until its case releases it.">
        {schemas.length > 1 && (
          <select
            aria-label="Schema"
            value={schema}
            onChange={(event) => go("holds", { schema: event.currentTarget.value })}
          >
            {schemas.map(([name, text]) => (
              <option key={name} value={name}>
                {text}
              </option>
            ))}
          </select>
        )}
        <ActionButton action={holdAny(session, schema)} look="primary" />
      </PageHead>
      <Card
        title={ofCase ? "Holds of one case" : "Holds in force"}
        aside={ofCase && <a href={href("holds", { schema })}>Show all cases</a>}
      >
        <Paged load={holds} what="holds" empty={noHolds}>
          {({ items }) => <HoldsTable holds={items} />}
        </Paged>
      </Card>
      <Card title="Pending erasures" aside={anyPending && <ActionButton action={ERASE_PENDING} look="small" />}>
        <Loaded load={pending} what="pending erasures">
          {({ waiting, unfinished }) => (
            <>
              {waiting.length > 0 && <Table label="Waiting erasures" columns={WAITING_COLUMNS} rows={waiting} />}
              {unfinished.length > 0 && (
                <Table label="Unfinished erasures" columns={UNFINISHED_COLUMNS} rows={unfinished} />
              )}
              {!anyPending && (
                <Empty icon="check" title="No erasure is pending">
                  One that a hold or a storage lock delays is listed here until it is done.
                </Empty>
              )}
            </>
          )}
        </Loaded>
      </Card>
    </>
  );
}
