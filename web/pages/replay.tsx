import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { showReason, strayEntries } from "../../src/replay/describe-steps.js";
import type { Replay } from "../../src/replay/model.js";
import type { ThreadDetail } from "../../src/server/api/index.js";
import { ActionButton } from "../actions/dialog.js";
import { eraseThread } from "../actions/erase.js";
import { exportThread } from "../actions/export.js";
import { holdThread } from "../actions/holds.js";
import { restore } from "../actions/thread.js";
import { ApiError, call } from "../api/client.js";
import { useLoad } from "../api/use-load.js";
import { day } from "../format.js";
import { Entries } from "../replay/entries.js";
import { Player } from "../replay/player.js";
import { Record } from "../replay/record.js";
import { href } from "../route.js";
import { given } from "../ui/filters.js";
import { Icon } from "../ui/icon.js";
import { Loaded } from "../ui/loaded.js";
import { Badge, Empty, Notice, Switch, useTitle } from "../ui/parts.js";
import { Name } from "../ui/text.js";
import { ThreadBadges } from "../ui/thread-link.js";
import { InSchema, Labels } from "../ui/threads.js";
import { STATE_NAMES } from "../words.js";

const VIEWS = [
  ["replay", "Replay"],
  ["record", "Archives and holds"],
] as const;

export function ReplayPage({ query }: { query: URLSearchParams }): JSX.Element {
  const address = { threadId: query.get("thread") ?? "", schema: given(query, "schema") };
  useTitle("Replay");
  const [view, setView] = useState<(typeof VIEWS)[number][0]>("replay");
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
            <a class="button square quiet" href={href("threads")} aria-label="All threads" title="All threads">
              <Icon name="left" />
            </a>
            <h1>
              <Name text={address.threadId} />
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
        {replay.data && <Verdict replay={replay.data} />}
      </div>
      <div class="replay" hidden={view !== "replay"}>
        <Loaded load={replay} what="the replay">
          {(loaded) => (
            <>
              <Caveats replay={loaded} />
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
          {(loaded) => <Record thread={loaded} />}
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

/** The server shows nothing from an archive that fails its checks, so a replay in hand is the proof. */
function Verdict({ replay: { generations, complete } }: { replay: Replay }): JSX.Element {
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

function Caveats({ replay }: { replay: Replay }): JSX.Element {
  const stray = strayEntries(replay);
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
      {stray.length > 0 && <Stray entries={stray} />}
    </>
  );
}

function Stray({ entries }: { entries: ReturnType<typeof strayEntries> }): JSX.Element {
  const [open, setOpen] = useState(false);
  return (
    <details class="stray" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>Recorded, but the step that it belongs to is gone</summary>
      <div class="scene">{open && <Entries entries={entries} />}</div>
    </details>
  );
}
