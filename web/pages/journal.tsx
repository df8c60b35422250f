import type { JSX } from "preact";
import type { JournalEntry } from "../../src/server/api/index.js";
import { type Action, ActionButton } from "../actions/dialog.js";
import { call, download } from "../base/client.js";
import { capitalise, clock, count, day, sentence } from "../base/format.js";
import { usePages } from "../base/use-load.js";
import { Filters, periodOf, queryValue, SelectFilter, TextFilter } from "../ui/filters.js";
import { Paged } from "../ui/loaded.js";
import { type Column, Empty, Facts, PageHead, Table } from "../ui/parts.js";
import { UserText } from "../ui/text.js";
import { ThreadLink } from "../ui/threads.js";

const EVENTS = new Map([
  ["replay", "Replayed"],
  ["search", "Searched"],
  ["search-hit", "Found by a search"],
  ["export", "Exported"],
  ["bundle", "Evidence bundle made"],
  ["extract-run", "Extract run"],
  ["extract", "Put in an extract"],
  ["extract-removed", "Removed from an extract"],
  ["hold", "Hold placed"],
  ["release", "Hold released"],
  ["erase", "Erased"],
  ["erase-pending", "Erasure put on waiting list"],
  ["erase-cancelled", "Erasure withdrawn"],
  ["erase-objects", "Stored files destroyed"],
  ["archive", "Archived"],
  ["copy", "Copied to the archive"],
  ["trim", "History archived"],
  ["restore", "Restored"],
  ["forget", "Deleted by its user"],
  ["expire", "Expired"],
  ["verify", "Archives checked"],
  ["damage", "Damage found"],
  ["pause", "Deletion paused"],
  ["resume", "Deletion resumed"],
  ["policy", "Policy recorded"],
  ["restore-asked", "Restore asked for"],
  ["export-asked", "Export asked for"],
  ["sweep-asked", "Sweep asked for"],
  ["resume-asked", "Resuming asked for"],
  ["sign-in", "Signed in"],
  ["token add", "Access token made"],
  ["token revoke", "Access token revoked"],
]);

const COLUMNS: Column<JournalEntry>[] = [
  { title: "No.", kind: "number", cell: ({ seq }) => <span class="muted">{count(seq)}</span> },
  { title: "When (UTC)", cell: ({ at }) => <time dateTime={at}>{`${day(at)}, ${clock(at)}`}</time> },
  { title: "Who", cell: ({ actor }) => <UserText text={actor} /> },
  {
    title: "What",
    cell: ({ action }) => <strong>{EVENTS.get(action) ?? capitalise(action.replaceAll("-", " "))}</strong>,
  },
  {
    title: "Thread",
    cell: ({ thread, threadId, schema }) =>
      threadId === null ? (
        thread && <code title={thread}>{thread.slice(0, 10)}…</code>
      ) : (
        <ThreadLink {...{ threadId, schema }} />
      ),
  },
  { title: "Case", cell: (entry) => entry.case && <UserText text={entry.case} /> },
  { title: "Details", kind: "main", cell: (entry) => <Details entry={entry} /> },
];

/** The summary begins with the note in quotes, and goes on with facts under their names in the code. */
function Details({ entry: { note, summary } }: { entry: JournalEntry }): JSX.Element {
  const facts = (note === null ? summary : summary.slice(JSON.stringify(note).length + 2))
    .replace(/\bhold [0-9a-f-]{36}(, )?|, hold [0-9a-f-]{36}$/, "")
    .replace(/filterHold [0-9a-f-]{36}/, "part of a wider hold")
    .replace("sameFilter", "the same hold in a further schema")
    .replace("filterKeys", "chosen by")
    .replace("overrideRetention", "retention overridden")
    .replace("requestedBy", "asked for by");
  return (
    <>
      {note !== null && <UserText text={note} />}
      {facts && (
        <div class="muted fine">
          <UserText text={facts} />
        </div>
      )}
    </>
  );
}

const CHECK: Action = {
  label: "Check for tampering",
  icon: "shield",
  needs: "audit",
  title: "Check the journal",
  about:
    "Each entry is chained to the one before it, and copied to the archive storage. This follows the whole chain and compares it with those copies.",
  noReason: true,
  confirm: "Check",
  async run() {
    const { sound, faults, entries, head, copiedThrough, uncopied, copyProblem } = await call("verifyJournal");
    const body = (
      <Facts
        facts={[
          ["Entries checked", count(entries)],
          ["Copied to storage", copiedThrough > 0 ? `Up to entry ${count(copiedThrough)}` : "None yet"],
          ["Latest checksum", <code key="hash">{head.hash}</code>],
        ]}
      />
    );
    if (sound) return { tone: "good", title: "No sign of tampering", body };
    if (faults.length === 0) {
      const why = copyProblem ? `Copying failed: ${sentence(copyProblem)}` : "Check again in a moment.";
      const text = `Entries that are not yet copied to storage: ${count(uncopied)}. A change or a removal there would not show. ${why}`;
      return { tone: "warn", title: "The newest entries could not be checked", text, body };
    }
    return {
      tone: "bad",
      title: "The journal is not intact",
      text: faults.map(({ message }) => sentence(message)).join(" "),
      body,
    };
  },
};

const FORMATS = {
  html: { label: "Download report", title: "Download a report for an auditor", holds: "One page that sums up" },
  csv: { label: "Download CSV", title: "Download the report as a spreadsheet", holds: "Every line of" },
};

function report(query: URLSearchParams, format: keyof typeof FORMATS): Action {
  const [from = "the beginning", to = "today"] = ["from", "to"]
    .map((name) => queryValue(query, name))
    .map((date) => date && day(date));
  const { label, title, holds } = FORMATS[format];
  return {
    label,
    icon: "download",
    needs: "audit",
    title,
    about: `${holds} what was done from ${from} to ${to}. To change the period, set the dates in the filters.`,
    noReason: true,
    confirm: "Download",
    async run() {
      let verdict: string | null = null;
      const file = await download("report", { query: { ...periodOf(query), format } }, (headers) => {
        verdict = headers.get("coldthread-journal");
      });
      const text = `Look for ${file} among your downloads.`;
      if (verdict === "sound") return { tone: "good", title: "The report is ready", text };
      const more = `${text} It begins with the details.`;
      return verdict === "damaged"
        ? { tone: "bad", title: "The journal is not intact, so the report may be wrong", text: more }
        : {
            tone: "warn",
            title: "The newest entries could not be checked, so the report may be incomplete",
            text: more,
          };
    },
  };
}

export function Journal({ query }: { query: URLSearchParams }): JSX.Element {
  const [schema, threadId, actor, ofCase] = ["schema", "thread", "actor", "case"].map((name) =>
    queryValue(query, name),
  );
  const filter = { schema, threadId, actor, case: ofCase, action: query.getAll("event"), ...periodOf(query) };
  const pages = usePages(`${query}`, (cursor, signal) =>
    call("journal", { query: { ...filter, cursor, limit: 25 }, signal }),
  );
  const lead = (
    <>
      <TextFilter label="Thread id" name="thread" query={query} />
      <TextFilter label="Who" name="actor" query={query} />
      <TextFilter label="Case" name="case" query={query} />
    </>
  );
  const empty = <Empty icon="journal" title={query.size > 0 ? "No entry matches" : "Nothing is on record yet"} />;
  return (
    <>
      <PageHead title="Journal" lead="Every change and every reading of a thread, newest first.">
        <ActionButton action={report(query, "html")} />
        <ActionButton action={report(query, "csv")} />
        <ActionButton action={CHECK} look="primary" />
      </PageHead>
      <div class="card">
        <Filters page="journal" query={query} lead={lead}>
          <SelectFilter label="What" name="event" query={query} choices={[["", "Anything"], ...EVENTS]} />
        </Filters>
        <Paged load={pages} what="the journal" empty={empty}>
          {({ items }) => <Table label="Journal entries" columns={COLUMNS} rows={items} />}
        </Paged>
      </div>
    </>
  );
}
