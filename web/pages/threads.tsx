import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { counted, printable } from "../../src/base/text.js";
import { finderOf } from "../../src/replay/search-text.js";
import type { QueryOf, ResponseOf, Thread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { extractThreads } from "../actions/extract.js";
import { call } from "../base/client.js";
import { day } from "../base/format.js";
import { usePlaceState } from "../base/place.js";
import { href } from "../base/route.js";
import { checkSelection, type Where, wherePairs } from "../base/selection.js";
import { useSession } from "../base/session.js";
import { usePages } from "../base/use-load.js";
import { Filters, OrderFilter, orderOf, periodOf, queryValue, SelectFilter, TextFilter } from "../ui/filters.js";
import { Paged } from "../ui/loaded.js";
import { type Column, Empty, Notice, PageHead } from "../ui/parts.js";
import { ErrorMessage, UserText, When } from "../ui/text.js";
import {
  InSchema,
  Labels,
  ReplayLink,
  SchemaTable,
  STATE_NAMES,
  STATUSES,
  ThreadBadges,
  type ThreadName,
  Unlabelled,
} from "../ui/threads.js";

type Filter = Omit<QueryOf<"search">, "cursor">;
type Found = ResponseOf<"search">;
type Sought = { text?: string | undefined; tool?: string };
/** A thread that could not be searched, wholly or in part. */
type Unread = ThreadName & { why: string };

const ANY = ["", "Any"];
const MATCHES_A_PAGE = 10;
const UNREAD_NAMED = 100;
/** Marks the choice of a label's key, which may have any name. */
const BY_KEY = "key:";

const COLUMNS: Column<Thread>[] = [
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
    title: "Status",
    cell: (thread) => (
      <div class="badges">
        <ThreadBadges thread={thread} />
      </div>
    ),
  },
  { title: "State", cell: ({ state }) => STATE_NAMES[state] },
  { title: "Last active", cell: ({ lastActivity }) => <When time={lastActivity} /> },
  { title: "Retained until", cell: ({ retainUntil }) => retainUntil && day(retainUntil) },
  { title: "Archive size", kind: "number", cell: ({ storedBytes }) => storedBytes !== null && formatSize(storedBytes) },
];

export function Threads({ query }: { query: URLSearchParams }): JSX.Element {
  const { indexedKeys, may } = useSession();
  const sought = soughtOf(query);
  const [chosen, choose] = useState<{ query: URLSearchParams; by: string }>();
  const by = chosen?.query === query ? chosen.by : query.get("by");
  const keys = new Set([...indexedKeys, ...Object.keys(whereOf(query))]);
  const ways = [
    ["", "Start of the thread id"],
    ...(may("read")
      ? [
          ["text", "Words in the conversation"],
          ["tool", "Tool that was called"],
        ]
      : []),
    ...[...keys].map((key) => [`${BY_KEY}${key}`, key]),
  ];
  const statuses = Object.entries(STATUSES).map(([status, [name]]) => [status, name]);
  const flags = [ANY, ["held", "On hold"], ["damaged", "Damaged"]];
  const lead = (
    <>
      <SelectFilter
        label="Search by"
        name="by"
        query={query}
        choices={ways}
        waits
        onChoose={(by) => choose({ query, by })}
      />
      <TextFilter label="Search for" name="q" query={query} />
      {by === "tool" && <TextFilter label="With these words in the call" name="words" query={query} />}
      {readsThreads(by) &&
        [...keys].map((key) => (
          <TextFilter key={key} label={`Only with ${printable(key)}`} name={`${BY_KEY}${key}`} query={query} />
        ))}
    </>
  );
  return (
    <>
      <PageHead title="Threads" lead="Every conversation, live or archived. Open one to replay it.">
        {sought === undefined && <ActionButton action={extractThreads(() => filterOf(query), whereOf(query))} />}
      </PageHead>
      <div class="card">
        <Filters page="threads" query={query} lead={lead}>
          <SelectFilter label="Status" name="status" query={query} choices={[ANY, ...statuses]} />
          <SelectFilter label="State" name="state" query={query} choices={[ANY, ...Object.entries(STATE_NAMES)]} />
          <SelectFilter label="Marked" name="only" query={query} choices={flags} />
          {!readsThreads(by) && <OrderFilter query={query} usual="Thread id" date="Last active" />}
        </Filters>
        {sought === undefined ? (
          <List key={`${query}`} query={query} />
        ) : (
          <Matches key={`${query}`} query={query} sought={sought} />
        )}
      </div>
    </>
  );
}

function readsThreads(by: string | null): boolean {
  return by === "text" || by === "tool";
}

/** Undefined unless the address asks for a search of the conversations. */
function soughtOf(query: URLSearchParams): Sought | undefined {
  const [by, q] = [query.get("by"), queryValue(query, "q")];
  if (q === undefined || !readsThreads(by)) return undefined;
  return by === "text" ? { text: q } : { tool: q, text: queryValue(query, "words") };
}

/** The label that is searched for or, in a search for words, the labels that narrow it. */
function whereOf(query: URLSearchParams): Where {
  const by = query.get("by") ?? "";
  const fields: [string, string][] = readsThreads(by) ? [...query] : [[by, query.get("q") ?? ""]];
  const labels = fields.filter(([name]) => name.startsWith(BY_KEY));
  return Object.fromEntries(labels.map(([name, value]) => [name.slice(BY_KEY.length), value.trim()]));
}

/** Throws for what must not pass for "no filter" or "no match". */
function filterOf(query: URLSearchParams): Filter {
  const [by = "", sought, only] = ["by", "q", "only"].map((name) => queryValue(query, name));
  const where = whereOf(query);
  checkSelection({ where, ...periodOf(query) });
  return {
    schema: queryValue(query, "schema"),
    prefix: by === "" ? sought?.trim() : undefined,
    where: wherePairs(where),
    status: query.getAll("status") as Thread["status"][],
    state: query.getAll("state") as Thread["state"][],
    held: only === "held" ? "true" : undefined,
    damaged: only === "damaged" ? "true" : undefined,
    ...periodOf(query),
  };
}

function List({ query }: { query: URLSearchParams }): JSX.Element {
  // Only the first page has the count, and that page may be passed over as empty.
  const [unlabelled, setUnlabelled] = usePlaceState("unlabelled", 0);
  const pages = usePages("threads", async (cursor, signal) => {
    const page = await call("threads", {
      query: { ...filterOf(query), order: orderOf(query), cursor, limit: 25 },
      signal,
    });
    if (page.unlabelled !== null) setUnlabelled(page.unlabelled);
    return page;
  });
  const empty =
    query.size > 0 ? (
      <Empty icon="search" title="No thread matches">
        Ids and values must match in letter case too. Try fewer filters.
      </Empty>
    ) : (
      <Empty icon="chat" title="There are no threads yet">
        They appear here once your application has saved a conversation.
      </Empty>
    );
  return (
    <>
      <Unlabelled count={pages.error ? 0 : unlabelled} where={whereOf(query)} />
      <Paged load={pages} what="threads" empty={empty}>
        {({ items }) => <SchemaTable label="Threads" columns={COLUMNS} rows={items} />}
      </Paged>
    </>
  );
}

/** The server keeps no index of conversations, and reads a few at each call. */
function Matches({ query, sought }: { query: URLSearchParams; sought: Sought }): JSX.Element {
  const [tally, setTally] = usePlaceState<Record<string, { searched: number; unread: Unread[] }>>("tally", {});
  const [unlabelled, setUnlabelled] = usePlaceState("unlabelled", 0);
  const search = async (
    start: string | undefined,
    signal: AbortSignal,
  ): Promise<Pick<Found, "items" | "nextCursor">> => {
    const items: Found["items"] = [];
    for (let cursor = start; ; ) {
      const part = await call("search", { query: { ...filterOf(query), cursor }, body: sought, signal });
      const counts = { [cursor ?? ""]: { searched: part.searched, unread: unreadOf(part) } };
      setTally((last) => ({ ...last, ...counts }));
      if (part.unlabelled !== null) setUnlabelled(part.unlabelled);
      items.push(...part.items);
      if (part.nextCursor === null || items.length >= MATCHES_A_PAGE) return { items, nextCursor: part.nextCursor };
      cursor = part.nextCursor;
    }
  };
  const pages = usePages("matches", search, { once: true });
  const searched = Object.values(tally).reduce((sum, part) => sum + part.searched, 0);
  const unread = Object.values(tally).flatMap((part) => part.unread);
  const nothing = sought.tool === undefined ? "Those words were not found" : "No such call was found";
  return (
    <>
      <p class="muted remark" role="status" hidden={pages.error && searched === 0}>
        {counted(searched, "thread")} searched{pages.data?.nextCursor === null ? "" : " so far"}. Filters make a search
        quicker. The journal records that you searched, but not for what.
      </p>
      {unread.length > 0 && <UnreadThreads threads={unread} />}
      <Unlabelled count={unlabelled} where={whereOf(query)} />
      <Paged
        load={pages}
        what="matches"
        empty={<Empty icon="search" title={unread.length > 0 ? `${nothing} in what could be read` : nothing} />}
      >
        {({ items }) => (
          <ul class="matches">
            {items.map((item) => (
              <Match
                key={`${item.thread.schema}\0${item.thread.threadId}`}
                {...item}
                find={sought.text ?? sought.tool ?? ""}
              />
            ))}
          </ul>
        )}
      </Paged>
    </>
  );
}

function unreadOf({ failures, incompleteThreads }: Found): Unread[] {
  return [
    ...failures.map(({ schema, threadId, message }) => ({ schema, threadId, why: message })),
    ...incompleteThreads.map((thread) => ({ ...thread, why: "Part of it could not be read. Its replay says why." })),
  ];
}

function UnreadThreads({ threads }: { threads: Unread[] }): JSX.Element {
  return (
    <Notice tone="warn" title={`${counted(threads.length, "thread")} could not be read in full, and may match too.`}>
      <details class="fine">
        <summary>{threads.length > UNREAD_NAMED ? `The first ${UNREAD_NAMED}` : "Which, and why"}</summary>
        <ul>
          {threads.slice(0, UNREAD_NAMED).map(({ schema, threadId, why }) => (
            <li key={`${schema}\0${threadId}`}>
              <ReplayLink schema={schema} threadId={threadId} />
              <InSchema schema={schema} />: <ErrorMessage message={why} />
            </li>
          ))}
        </ul>
      </details>
    </Notice>
  );
}

function Match({ thread, matches, find }: Found["items"][number] & { find: string }): JSX.Element {
  const { schema } = thread;
  const finder = finderOf(find);
  return (
    <li>
      <div class="badges">
        <span>
          <ReplayLink {...thread} />
          <InSchema schema={schema} />
        </span>
        <ThreadBadges thread={thread} />
        <Labels thread={thread} />
      </div>
      {matches.map(({ checkpointId, excerpt, time }, index) => (
        <a
          key={index}
          class="excerpt"
          href={href("replay", { thread: thread.threadId, schema, step: checkpointId, find })}
        >
          <UserText text={excerpt} spans={finder?.(excerpt)} />
          <span class="muted">{time && day(time)}</span>
        </a>
      ))}
    </li>
  );
}
