import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { counted } from "../../src/base/text.js";
import type { Erasure, Person, PersonHold, PersonThread } from "../../src/server/api/index.js";
import { ActionButton } from "../actions/dialog.js";
import { erasePersonAction, FIND_RECEIPT, withdrawPerson } from "../actions/erase.js";
import { exportPerson } from "../actions/export.js";
import { holdPerson, releasePerson } from "../actions/holds.js";
import { ErasureBadge, ErasureView } from "../actions/receipt.js";
import { call } from "../base/client.js";
import { capitalise, count, dateAndTime, day } from "../base/format.js";
import { href } from "../base/route.js";
import { checkSelection, describeFilter, describePeriod, type PersonSelection, wherePairs } from "../base/selection.js";
import { useSession } from "../base/session.js";
import { useLoad } from "../base/use-load.js";
import { Filters, periodOf, queryValue, SelectFilter, TextFilter } from "../ui/filters.js";
import { Loaded } from "../ui/loaded.js";
import { Badge, Card, type Column, Empty, Figure, Notice, PageHead, Table } from "../ui/parts.js";
import { UserText, WhenAndWho } from "../ui/text.js";
import { Labels, ReplayLink, SchemaTable, STATE_NAMES, ThreadBadges, Unlabelled } from "../ui/threads.js";

const FIRST_SHOWN = 25;

export function PersonPage({ query }: { query: URLSearchParams }): JSX.Element {
  const { indexedKeys } = useSession();
  const key = queryValue(query, "key") ?? indexedKeys[0];
  const keys = [...new Set([...indexedKeys, ...(key === undefined ? [] : [key])])];
  const lead = (
    <>
      <SelectFilter label="Label" name="key" query={query} choices={keys.map((each) => [each, each])} waits />
      <TextFilter label="Value" name="value" query={query} />
    </>
  );
  return (
    <>
      <PageHead title="People" lead="Hold, export or erase all of one person's threads, without having to read them.">
        <ActionButton action={FIND_RECEIPT} />
      </PageHead>
      {key === undefined ? (
        <Notice tone="warn" title="No label is set up, so nobody can be looked up">
          <p>Whoever runs coldthread names the label that identifies a person under index, in the settings.</p>
        </Notice>
      ) : (
        <div class="card">
          <Filters page="person" query={query} lead={lead} />
          {query.size === 0 && (
            <Empty icon="person" title="Whose threads are you looking for?">
              Enter the id by which your application knows the person.
            </Empty>
          )}
        </div>
      )}
      {key !== undefined && query.size > 0 && <Found key={`${query}`} selection={selectionOf(query, key)} />}
    </>
  );
}

function selectionOf(query: URLSearchParams, key: string): PersonSelection {
  return {
    where: { [key]: query.get("value")?.trim() ?? "" },
    schema: queryValue(query, "schema"),
    ...periodOf(query),
  };
}

function Found({ selection }: { selection: PersonSelection }): JSX.Element {
  const { where } = selection;
  const person = useLoad("person", (signal) => {
    checkSelection(selection);
    return call("person", { query: { ...selection, where: wherePairs(where) }, signal });
  });
  // Receipts do not wait for the threads: once the last with this label is erased, those give an error.
  const hasReceipts = useSession().may("erase") && !Object.values(where).includes("");
  return (
    <>
      <Loaded load={person} what="this person's threads">
        {(loaded) => <Summary selection={selection} person={loaded} />}
      </Loaded>
      {hasReceipts && <Receipts selection={selection} />}
      {person.data && person.data.holds.length > 0 && <Holds holds={person.data.holds} />}
      {person.data && <Threads selection={selection} person={person.data} />}
    </>
  );
}

interface Props {
  selection: PersonSelection;
  person: Person;
}

function Summary({ selection, person: { threads, owned, held, unlabelled, holds } }: Props): JSX.Element {
  const [[key, value] = ["", ""]] = Object.entries(selection.where);
  const { schemas } = useSession();
  const scope = [
    describePeriod(selection) ? `active ${describePeriod(selection)}` : "of any date",
    schemas.length > 1 && `in ${selection.schema ?? "every schema"}`,
  ];
  const heldIn = [...new Set(holds.flatMap((hold) => (hold.own ? hold.schemas : [])))].sort();
  const future =
    heldIn.length === 0
      ? "No hold on this person covers future threads"
      : `Future threads are held too${schemas.length > 1 ? `, in ${heldIn.join(", ")}` : ""}`;
  return (
    <>
      <header class="page-head person-head">
        <div>
          <h2>
            <span class="muted">
              <UserText text={key} />
            </span>{" "}
            <UserText text={value} />
          </h2>
          <p class="muted">
            <UserText text={`Threads ${scope.filter(Boolean).join(", ")}`} />
          </p>
        </div>
        <div class="buttons">
          <ActionButton action={holdPerson(selection)} />
          <ActionButton action={erasePersonAction(selection)} look="danger" />
          {threads > 0 && <ActionButton action={exportPerson(selection)} look="primary" />}
        </div>
      </header>
      <dl class="figures">
        <Figure label="Own threads" value={count(owned)}>
          Every action here covers these
        </Figure>
        <Figure label="Took part in" value={count(threads - owned)}>
          An erasure leaves these; holds and exports cover them
        </Figure>
        <Figure label="On hold" value={count(held)}>
          <UserText text={future} />
        </Figure>
        <Figure label="Could not be judged" value={count(unlabelled)}>
          {unlabelled > 0 ? "For want of this label" : "Every thread has this label"}
        </Figure>
      </dl>
      <Unlabelled count={unlabelled} where={selection.where} />
    </>
  );
}

function Holds({ holds }: { holds: PersonHold[] }): JSX.Element {
  const several = useSession().schemas.length > 1;
  const columns: Column<PersonHold>[] = [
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
      cell: ({ filter, threads, schemas }) => (
        <>
          <UserText text={filter ? capitalise(describeFilter(filter)) : "Threads that were named"} />
          <div class="muted fine">
            <UserText text={`${count(threads)} here${several ? `; in force in ${schemas.join(", ")}` : ""}`} />
          </div>
        </>
      ),
    },
    { title: "Reason", kind: "main", cell: ({ reason }) => <UserText text={reason} /> },
    { title: "Placed", cell: ({ placedAt, placedBy }) => <WhenAndWho time={placedAt} actor={placedBy} /> },
    {
      title: "Action",
      kind: "action",
      // Another filter protects other people too, so it is not released from this person's page.
      cell: (hold) =>
        hold.own || !hold.filter ? (
          <ActionButton action={releasePerson(hold)} look="small" />
        ) : (
          <span class="muted fine">Released under Holds</span>
        ),
    },
  ];
  return (
    <Card title="Holds">
      <Table label="Holds" columns={columns} rows={holds} />
    </Card>
  );
}

function Threads({ selection, person: { items, threads } }: Props): JSX.Element {
  const [whole, setWhole] = useState(false);
  const isAnOwner = ({ owners }: PersonThread): boolean =>
    Object.entries(selection.where).every(([key, value]) => owners[key]?.includes(value));
  const columns: Column<PersonThread>[] = [
    {
      title: "Thread",
      kind: "main",
      cell: (thread) => (
        <>
          <ReplayLink {...thread} />
          <Labels thread={thread} />
        </>
      ),
    },
    {
      title: "Role",
      cell: (thread) => (thread.owned ? "Owner" : isAnOwner(thread) ? "Not sole owner" : "Participant"),
    },
    {
      title: "Status",
      cell: (thread) => (
        <div class="badges">
          <ThreadBadges thread={thread} />
          {thread.erasureWaiting && <Badge tone="bad">Erasure pending</Badge>}
        </div>
      ),
    },
    { title: "State", cell: ({ state }) => STATE_NAMES[state] },
    { title: "Active", cell: activityOf },
  ];
  const rows = whole ? items : items.slice(0, FIRST_SHOWN);
  const aside = threads > 0 && <span class="muted fine">Opening one is recorded as a reading</span>;
  return (
    <Card title="Threads" aside={aside}>
      {threads > 0 ? (
        <SchemaTable label="Threads" columns={columns} rows={rows} />
      ) : (
        <Empty icon="search" title="No thread was found">
          The value must match in letter case too{describePeriod(selection) && ", and only the period was looked at"}.
        </Empty>
      )}
      {rows.length < threads && (
        <div class="pager">
          <span class="muted">
            The newest {count(rows.length)} of {count(threads)} are listed. The actions cover them all.
          </span>
          {rows.length < items.length && (
            <button type="button" onClick={() => setWhole(true)}>
              Show more
            </button>
          )}
        </div>
      )}
    </Card>
  );
}

function activityOf({ firstActivity, lastActivity }: PersonThread): string {
  const days = [firstActivity, lastActivity].flatMap((time) => (time ? day(time) : []));
  return [...new Set(days)].join(" to ") || "Not recorded";
}

function Receipts({ selection: { where } }: { selection: PersonSelection }): JSX.Element | null {
  const load = useLoad("receipts", (signal) => call("erasureReceipts", { body: { where }, signal }));
  if (!load.error && !load.data?.items.length) return null;
  const isOpen = load.data?.items.some(({ outcome }) => outcome === "pending" || outcome === "failed");
  return (
    <Card title="Erasure receipts" aside={isOpen && <ActionButton action={withdrawPerson(where)} look="small" />}>
      <Loaded load={load} what="the receipts">
        {({ items }) => items.toReversed().map((erasure) => <EarlierReceipt key={erasure.id} erasure={erasure} />)}
      </Loaded>
      {isOpen && <p class="muted remark">To finish a request now, once nothing is in its way, choose Erase again.</p>}
    </Card>
  );
}

function EarlierReceipt({ erasure }: { erasure: Erasure }): JSX.Element {
  return (
    <details class="earlier">
      <summary>
        <ErasureBadge erasure={erasure} /> {counted(erasure.receipts.length, "thread")}{" "}
        <span class="muted">
          asked for on {dateAndTime(erasure.at)} by <UserText text={erasure.actor} />
        </span>
      </summary>
      <div class="stack">
        <ErasureView erasure={erasure} />
      </div>
    </details>
  );
}
