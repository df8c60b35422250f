import type { JSX } from "preact";
import type { Generation, ThreadDetail } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { verify } from "../actions/thread.js";
import { day } from "../format.js";
import { HoldsTable } from "../pages/holds.js";
import { href } from "../route.js";
import { useSession } from "../session.js";
import { Badge, Card, Empty, type Fact, Facts } from "../ui/parts.js";
import { type Column, Table } from "../ui/table.js";
import { Name, When } from "../ui/text.js";
import { Labels } from "../ui/threads.js";

const KINDS: Record<string, string> = {
  whole: "The whole thread",
  copy: "A copy of the live thread",
  trim: "Its earlier history",
  another: "Another conversation under this id",
};

const COLUMNS: Column<Generation>[] = [
  { title: "Archive", cell: ({ generation, kind }) => `${generation}. ${KINDS[kind] ?? kind}` },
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

/** What coldthread has on file about a thread. */
export function Record({ thread }: { thread: ThreadDetail }): JSX.Element {
  const { schema, threadId, generations, holds, restoredAt } = thread;
  const journal = useSession().may("audit") && (
    <a href={href("journal", { thread: threadId, schema })}>See its journal</a>
  );
  const facts: Fact[] = [
    ["First active", <When key="first" time={thread.firstActivity} exact />],
    ["Last active", <When key="last" time={thread.lastActivity} exact />],
    ["Restored", restoredAt && <When key="restored" time={restoredAt} exact />],
    ["Schema", <Name key="schema" text={schema} />],
    ["Labels", Object.values(thread.labels).flat().length > 0 ? <Labels key="labels" thread={thread} /> : "None"],
  ];
  return (
    <>
      <Card title="About this thread" aside={journal}>
        <Facts facts={facts} />
      </Card>
      <Card title="Archives" aside={generations.length > 0 && <ActionButton action={verify(thread)} look="small" />}>
        {generations.length > 0 ? (
          <Table label="Archives" columns={COLUMNS} rows={generations} />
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
