import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { counted, printable } from "../../src/base/text.js";
import { showReason, strayEntries } from "../../src/replay/describe-steps.js";
import type { Replay } from "../../src/replay/model.js";
import type { Generation, Thread, ThreadDetail } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { type Action, ActionButton } from "../actions/dialog.js";
import { eraseThread } from "../actions/erase.js";
import { exportThread } from "../actions/export.js";
import { holdThread } from "../actions/holds.js";
import { followJob, RESTORED } from "../actions/jobs.js";
import { ApiError, call } from "../base/client.js";
import { day, sentence } from "../base/format.js";
import { href, linkBack } from "../base/route.js";
import { useSession } from "../base/session.js";
import { useLoad } from "../base/use-load.js";
import { Entries } from "../replay/chat.js";
import { findIn, Marked } from "../replay/find.js";
import { Player } from "../replay/player.js";
import { queryValue } from "../ui/filters.js";
import { Icon } from "../ui/icon.js";
import { Loaded } from "../ui/loaded.js";
import { Badge, Card, type Column, Empty, type Fact, Facts, Notice, Switch, Table, useTitle } from "../ui/parts.js";
import { UserText, When } from "../ui/text.js";
import { InSchema, Labels, STATE_NAMES, ThreadBadges, type ThreadName } from "../ui/threads.js";
import { HoldsTable } from "./holds.js";

const VIEWS = [
  ["replay", "Replay"],
  ["record", "Archives and holds"],
] as const;

export function ReplayPage({ query }: { query: URLSearchParams }): JSX.Element {
  const address = { threadId: query.get("thread") ?? "", schema: queryValue(query, "schema") };
  useTitle("Replay");
  const [view, setView] = useState<(typeof VIEWS)[number][0]>("replay");
  const back = linkBack("threads");
  const replay = useLoad("replay", (signal) => call("replay", { query: address, signal }), { once: true });
  // A replay that fails may have marked an archive as damaged.
  const detail = useLoad(replay.error ? "failed" : "thread", (signal) => call("thread", { query: address, signal }));
  const thread = detail.data;
  const isAmbiguous = address.schema === undefined && replay.error instanceof ApiError && replay.error.code === "usage";

  return (
    <>
      <header class="page-head thread-head">
        <div>
          <div class="title">
            <a
              class="button square quiet"
              href={back.href}
              onClick={back.onClick}
              aria-label="All threads"
              title="All threads"
            >
              <Icon name="left" />
            </a>
            <h1>
              <UserText text={address.threadId} />
            </h1>
            <InSchema schema={thread?.schema ?? address.schema} />
            {thread && <ThreadBadges thread={thread} />}
            {thread?.erasureWaiting && <Badge tone="bad">Erasure pending</Badge>}
          </div>
        </div>
        {thread && <ThreadActions thread={thread} />}
      </header>
      <div class="thread-bar">
        <Switch label="View" choices={VIEWS} value={view} onChange={setView} />
        <div class="thread-summary">
          <p class="muted">{thread && summaryOf(thread)}</p>
          {thread && <Labels thread={thread} />}
        </div>
        {replay.data && <IntegrityBadges replay={replay.data} />}
      </div>
      <div class="replay" hidden={view !== "replay"}>
        <Loaded load={replay} what="the replay">
          {(loaded) => (
            <>
              <ReplayWarnings replay={loaded} find={query.has("step") ? "" : (query.get("find") ?? "")} />
              {loaded.steps.length > 0 ? (
                <Player replay={loaded} query={query} />
              ) : (
                <Empty icon="chat" title="No step of this thread was saved" />
              )}
            </>
          )}
        </Loaded>
        {isAmbiguous && <a href={href("threads", { q: address.threadId })}>Choose among the threads with this id</a>}
      </div>
      {view === "record" && (
        <Loaded load={detail} what="the thread">
          {(loaded) => <ThreadRecord thread={loaded} />}
        </Loaded>
      )}
    </>
  );
}

function summaryOf({ state, lastActivity, retainUntil }: ThreadDetail): string {
  const parts = [
    lastActivity && `last active ${day(lastActivity)}`,
    retainUntil && `retained until ${day(retainUntil)}`,
  ];
  return [STATE_NAMES[state], ...parts].filter(Boolean).join(" · ");
}

function ThreadActions({ thread }: { thread: ThreadDetail }): JSX.Element {
  return (
    <div class="buttons">
      {thread.status !== "live" && <ActionButton action={restore(thread)} />}
      <ActionButton action={holdThread(thread)} />
      <ActionButton action={eraseThread(thread)} look="danger" />
      <ActionButton action={exportThread(thread)} look="primary" />
    </div>
  );
}

/** The server shows nothing from an archive that fails its checks, so a replay that loaded proves that they passed. */
function IntegrityBadges({ replay: { generations, complete } }: { replay: Replay }): JSX.Element {
  const archives = generations.filter((generation) => generation !== "live").length;
  return (
    <div class="badges">
      {archives > 0 && (
        <Badge tone="good" icon="shield">
          {archives > 1 ? `${archives} archives verified` : "Archive verified"} on opening
        </Badge>
      )}
      {generations.includes("live") && <Badge>Read from the live database{archives > 0 && " too"}</Badge>}
      <Badge tone={complete ? "good" : "warn"} icon={complete ? "check" : "warning"}>
        {complete ? "Complete" : "Not complete"}
      </Badge>
    </div>
  );
}

function ReplayWarnings({ replay, find }: { replay: Replay; find: string }): JSX.Element {
  const stray = useMemo(() => strayEntries(replay), [replay]);
  return (
    <>
      {!replay.complete && (
        <Notice tone="warn" title="This replay is not complete. Nothing has been guessed to fill the gaps.">
          <ul>
            {replay.reasons.map((reason) => (
              <li key={showReason(reason)}>{printable(showReason(reason))}</li>
            ))}
          </ul>
        </Notice>
      )}
      {replay.notes.map((note) => (
        <Notice key={note} tone="info" title={note} />
      ))}
      {stray.length > 0 && <StrayEntries key={find} entries={stray} find={find} />}
    </>
  );
}

/** A hit that no step says is among these, so `find` opens them. */
function StrayEntries({ entries, find }: { entries: ReturnType<typeof strayEntries>; find: string }): JSX.Element {
  const { spans, occurrences } = useMemo(() => findIn([{ step: 0, entries }], find), [entries, find]);
  const [open, setOpen] = useState(occurrences.length > 0);
  return (
    <details class="stray" open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>Recorded, but the step that it belongs to is gone</summary>
      <Marked.Provider value={{ spans, current: occurrences[0] }}>
        <div class="scene">{open && <Entries entries={entries} />}</div>
      </Marked.Provider>
    </details>
  );
}

const ARCHIVE_KINDS: Record<string, string> = {
  whole: "The whole thread",
  copy: "A copy of the live thread",
  trim: "Its earlier history",
  another: "Another conversation under this id",
};

const ARCHIVE_COLUMNS: Column<Generation>[] = [
  { title: "Archive", cell: ({ generation, kind }) => `${generation}. ${ARCHIVE_KINDS[kind] ?? kind}` },
  { title: "Made", cell: ({ archivedAt }) => day(archivedAt) },
  { title: "Retained until", cell: ({ retainUntil }) => day(retainUntil) },
  { title: "Size", kind: "number", cell: ({ storedBytes }) => formatSize(storedBytes) },
  {
    title: "Last check",
    cell: ({ damage, checkedAt }) => (
      <>
        <Badge tone={damage ? "bad" : "good"}>{damage ? "Damaged" : "Intact"}</Badge> <When time={checkedAt} />
      </>
    ),
  },
  { title: "Checksum (SHA-256)", kind: "main", cell: ({ sha256 }) => <code>{sha256}</code> },
];

/** A thread's dates, labels, archives and holds. */
function ThreadRecord({ thread }: { thread: ThreadDetail }): JSX.Element {
  const { schema, threadId, generations, holds, restoredAt } = thread;
  const journal = useSession().may("audit") && (
    <a href={href("journal", { thread: threadId, schema })}>See its journal</a>
  );
  const facts: Fact[] = [
    ["First active", <When key="first" time={thread.firstActivity} exact />],
    ["Last active", <When key="last" time={thread.lastActivity} exact />],
    ["Restored", restoredAt && <When key="restored" time={restoredAt} exact />],
    ["Schema", <UserText key="schema" text={schema} />],
    ["Labels", Object.values(thread.labels).flat().length > 0 ? <Labels key="labels" thread={thread} /> : "None"],
  ];
  return (
    <>
      <Card title="About this thread" aside={journal}>
        <Facts facts={facts} />
      </Card>
      <Card title="Archives" aside={generations.length > 0 && <ActionButton action={verify(thread)} look="small" />}>
        {generations.length > 0 ? (
          <Table label="Archives" columns={ARCHIVE_COLUMNS} rows={generations} />
        ) : (
          <Empty icon="archive" title="This thread has not been archived" />
        )}
      </Card>
      <Card title="Holds">
        {holds.length > 0 ? <HoldsTable holds={holds} /> : <Empty icon="lock" title="No hold is on this thread" />}
      </Card>
    </>
  );
}

function restore({ schema, threadId, status }: Thread): Action {
  const forgotten = status === "forgotten";
  return {
    label: "Restore",
    icon: "restore",
    needs: "restore",
    title: "Restore this thread",
    about: (
      <>
        Puts <UserText text={threadId} /> back in the live database exactly as it was. You do not need this to read it.
      </>
    ),
    fields: forgotten && (
      <label class="check">
        <input type="checkbox" required />I understand that its user deleted this chat, and will see it again
      </label>
    ),
    confirm: "Restore",
    async run(submission) {
      const body = { schema, threadId, ...submission.reasonAndCase, evenIfForgotten: forgotten };
      const { outcome, job } = await call("restore", { body });
      if (job) return followJob(job, submission);
      return outcome === "live" ? { tone: "good", title: "The thread is live already" } : RESTORED;
    },
  };
}

function verify({ schema, threadId }: ThreadName): Action {
  return {
    label: "Check again",
    icon: "shield",
    needs: "verify",
    title: "Check the archives",
    about:
      "Reads every archive of this thread from storage, and compares it with the checksums taken when it was made.",
    noReason: true,
    confirm: "Check",
    async run() {
      const { checked, cold, damages, failures } = await call("verify", { body: { schema, threadId } });
      const [fault] = [...damages, ...failures];
      if (fault) {
        const title = damages.length > 0 ? `${counted(damages.length, "archive")} damaged` : "The check did not finish";
        return { tone: "bad", title, text: sentence(fault.message) };
      }
      const text = cold > 0 ? `${counted(cold, "archive")} in cold storage could not be read.` : undefined;
      return {
        tone: cold > 0 ? "warn" : "good",
        title: `${counted(checked, "archive")} checked, no damage found`,
        text,
      };
    },
  };
}
