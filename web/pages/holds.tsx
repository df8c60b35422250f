import type { JSX } from "preact";
import type { Hold, ResponseOf } from "../../src/server/api/index.js";
import { ActionButton } from "../actions/dialog.js";
import { ERASE_PENDING, withdrawThread } from "../actions/erase.js";
import { holdByForm, release } from "../actions/holds.js";
import { call } from "../base/client.js";
import { capitalise, day } from "../base/format.js";
import { href } from "../base/route.js";
import { describeFilter, describeWhere } from "../base/selection.js";
import { useSession } from "../base/session.js";
import { useLoad, usePages } from "../base/use-load.js";
import { Filters, OrderFilter, orderOf, queryValue, TextFilter } from "../ui/filters.js";
import { Loaded, Paged } from "../ui/loaded.js";
import { Card, type Column, Empty, PageHead, Table } from "../ui/parts.js";
import { UserText, WhenAndWho } from "../ui/text.js";
import { ReplayLink, SchemaTable } from "../ui/threads.js";

type Pending = ResponseOf<"pendingErasures">;

const HOLD_COLUMNS: Column<Hold>[] = [
  {
    title: "Case",
    cell: (hold) => (
      <a href={href("holds", { case: hold.case })}>
        <UserText text={hold.case} />
      </a>
    ),
  },
  {
    title: "Covers",
    cell: ({ threadId, schema, filter, filterId }) => (
      <>
        {threadId === null ? <Filter filter={filter} /> : <ReplayLink {...{ threadId, schema }} />}
        {filterId !== null && <div class="muted fine">as part of a wider hold</div>}
      </>
    ),
  },
  { title: "Reason", kind: "main", cell: ({ reason }) => <UserText text={reason} /> },
  { title: "Placed", cell: ({ placedAt, placedBy }) => <WhenAndWho time={placedAt} actor={placedBy} /> },
  {
    title: "Action",
    kind: "action",
    cell: (hold) => hold.filterId === null && <Release hold={hold} />,
  },
];

const WAITING_COLUMNS: Column<Pending["waiting"][number]>[] = [
  { title: "Thread", cell: (request) => <ReplayLink {...request} /> },
  { title: "Case", cell: (request) => request.case && <UserText text={request.case} /> },
  { title: "Reason", kind: "main", cell: ({ reason }) => <UserText text={reason} /> },
  { title: "Asked for", cell: ({ requestedAt, requestedBy }) => <WhenAndWho time={requestedAt} actor={requestedBy} /> },
  {
    title: "Action",
    kind: "action",
    cell: (request) => <ActionButton action={withdrawThread(request)} look="small" />,
  },
];

const UNFINISHED_COLUMNS: Column<Pending["unfinished"][number]>[] = [
  { title: "Erased, with files still in storage", kind: "main", cell: ({ digest }) => <code>{digest}</code> },
  { title: "Begun", cell: ({ erasedAt }) => day(erasedAt) },
  { title: "Storage locked until", cell: ({ lockedUntil }) => lockedUntil && day(lockedUntil) },
];

const STORE_COLUMNS: Column<Pending["storeItems"][number]>[] = [
  {
    title: "Items in the long-term store",
    kind: "main",
    cell: ({ where }) => <UserText text={capitalise(describeWhere(where))} />,
  },
  { title: "Case", cell: (request) => request.case && <UserText text={request.case} /> },
  { title: "Asked for", cell: ({ requestedAt, requestedBy }) => <WhenAndWho time={requestedAt} actor={requestedBy} /> },
];

export function HoldsTable({ holds }: { holds: Hold[] }): JSX.Element {
  return <SchemaTable label="Holds" columns={HOLD_COLUMNS} rows={holds} />;
}

/** A hold on a filter, with a link to what it covers. A thread that has only just come to match is not in this table yet. */
function Filter({ filter }: Pick<Hold, "filter">): JSX.Element {
  const [[key, value] = [], ...others] = Object.entries(filter ?? {});
  const covered =
    others.length === 0
      ? href("person", { key, value })
      : href("threads", { by: `key:${key}`, q: value, only: "held" });
  return (
    <>
      <UserText text={capitalise(describeFilter(filter))} />
      <div class="fine">
        <a href={covered}>See all that are held now</a>
      </div>
    </>
  );
}

function Release({ hold }: { hold: Hold }): JSX.Element {
  return <ActionButton action={release(hold, useSession())} look="small" />;
}

export function Holds({ query }: { query: URLSearchParams }): JSX.Element {
  const session = useSession();
  const [ofCase, schema] = [queryValue(query, "case"), queryValue(query, "schema")];
  const search = query.get("q")?.trim() || undefined;
  const holds = usePages(`${query}`, (cursor, signal) =>
    call("holds", { query: { schema, case: ofCase, search, order: orderOf(query), cursor, limit: 25 }, signal }),
  );
  const pending = useLoad("pending", (signal) => call("pendingErasures", { signal }));
  const anyPending = pending.data !== undefined && Object.values(pending.data).flat().length > 0;
  const noHolds = search ? (
    <Empty icon="search" title="No hold matches">
      A person's page shows the holds on all of their threads.
    </Empty>
  ) : (
    <Empty icon="lock" title="No hold is in force">
      Place one here, or from the page of a person or a thread.
    </Empty>
  );
  return (
    <>
      <PageHead title="Holds" lead="A thread on legal hold cannot be erased or expired until its case releases it.">
        <ActionButton action={holdByForm(session, schema)} look="primary" />
      </PageHead>
      <Card
        title={ofCase ? "Holds of one case" : "Holds in force"}
        aside={ofCase && <a href={href("holds", { schema })}>Show all cases</a>}
      >
        <Filters
          page="holds"
          query={query}
          noPeriod
          lead={<TextFilter label="Case, thread, label, reason or who placed it" name="q" query={query} />}
        >
          {ofCase && <input type="hidden" name="case" value={ofCase} />}
          <OrderFilter query={query} usual="Thread id" date="Placed" />
        </Filters>
        <Paged load={holds} what="holds" empty={noHolds}>
          {({ items }) => <HoldsTable holds={items} />}
        </Paged>
      </Card>
      <Card title="Pending erasures" aside={anyPending && <ActionButton action={ERASE_PENDING} look="small" />}>
        <Loaded load={pending} what="pending erasures">
          {({ waiting, unfinished, storeItems }) => (
            <>
              {waiting.length > 0 && <SchemaTable label="Waiting erasures" columns={WAITING_COLUMNS} rows={waiting} />}
              {unfinished.length > 0 && (
                <Table label="Unfinished erasures" columns={UNFINISHED_COLUMNS} rows={unfinished} />
              )}
              {storeItems.length > 0 && (
                <Table label="Waiting in the long-term store" columns={STORE_COLUMNS} rows={storeItems} />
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
