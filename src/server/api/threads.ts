import { z } from "zod";
import type { Message } from "../../encodings/value.js";
import type { Change, Replay, State, Step } from "../../replay/model.js";
import { hold } from "./compliance.js";
import {
  count,
  dateOrTime,
  failures,
  flag,
  labels,
  repeatable,
  schemaChoice,
  text,
  threadState,
  threadStatus,
  time,
  unlabelled,
  withOutline,
} from "./fields.js";

export const threadFilter = {
  ...schemaChoice,
  prefix: text.optional().describe("The beginning of the id."),
  status: repeatable(threadStatus),
  state: repeatable(threadState),
  where: repeatable(text).describe("`KEY=VALUE`: a label that the thread has had."),
  since: dateOrTime.optional().describe("Active at or after this time."),
  until: dateOrTime.optional().describe("Active before this time."),
  held: flag.optional().describe("`true`: only threads under a hold."),
  damaged: flag.optional().describe("`true`: only threads with a damaged archive."),
};

export const thread = z
  .object({
    schema: z.string(),
    threadId: z.string(),
    status: threadStatus,
    state: threadState,
    firstActivity: time.nullable(),
    lastActivity: time.nullable(),
    labels: labels.describe("Every value that each key has had, the owner first."),
    owners: labels.describe("Several where different people have used the id."),
    metadata: z.record(z.string(), z.unknown()).describe("Each key's newest value."),
    held: z.boolean(),
    damaged: z.boolean(),
    generation: count.nullable().describe("This and the rest are null for a thread that has no archive."),
    sourceBytes: count.nullable(),
    storedBytes: count.nullable(),
    archivedAt: time.nullable(),
    retainUntil: time.nullable(),
  })
  .meta({ id: "Thread" });
export type Thread = z.infer<typeof thread>;

export const generation = z.object({
  generation: count,
  kind: z.string(),
  key: z.string(),
  sha256: z.string(),
  state: threadState,
  sourceBytes: count,
  storedBytes: count,
  archivedAt: time,
  retainUntil: time,
  checkedAt: time.describe("When it was last read back whole."),
  damage: z.string().nullable().describe("What that reading found wrong. Null: it verified."),
});
export type Generation = z.infer<typeof generation>;

export const threadDetail = thread.extend({
  restoredAt: time.nullable(),
  generations: z.array(generation),
  holds: z.array(hold),
  erasureWaiting: z.boolean(),
});
export type ThreadDetail = z.infer<typeof threadDetail>;

export const generationChoice = {
  generation: z.coerce.number<number>().int().min(1).optional().describe("Only this archive, without the live rows."),
};

const stepOutline = z.looseObject({ number: count, checkpointId: z.string(), namespace: z.string() });
const messageOutline = z.looseObject({ type: z.string(), content: z.unknown() });
const stateOutline = z.record(z.string(), z.unknown());

export const replay = withOutline<Replay>(
  z
    .looseObject({
      threadId: z.string(),
      steps: z.array(stepOutline),
      state: stateOutline,
      messages: z.array(messageOutline),
      complete: z.boolean(),
    })
    .describe("As `replay --json` prints it: see docs/library.md. Every archive in it has just passed its checks."),
);

export const replayStep = z.object({
  step: withOutline<Step>(stepOutline),
  state: withOutline<State>(stateOutline),
  messages: z.array(withOutline<Message>(messageOutline)),
  changes: z
    .array(withOutline<Change>(z.looseObject({ op: z.string(), path: z.array(z.string()) })))
    .describe("From the step before, or from step `from`."),
});

export const searchQuery = {
  text: text.optional().describe("Found whatever its letter case, quotes, spacing or emphasis."),
  tool: text.optional().describe("Only calls of this tool. `text` must then be in a call's arguments or result."),
};

const match = z.object({
  step: count.nullable().describe("The replay's step that says it. Null if its checkpoint is gone."),
  checkpointId: z.string().nullable(),
  namespace: z.string(),
  time: time.nullable(),
  channel: z.string(),
  excerpt: z.string(),
});

export const searchResults = z.object({
  items: z.array(z.object({ thread, matches: z.array(match) })),
  nextCursor: z.string().nullable().describe("Each call reads only so many threads. Go on until this is null."),
  unlabelled: unlabelled.nullable().describe("As in the list of threads."),
  searched: count,
  incomplete: count.describe("Threads with a value that could not be read, which may match unseen."),
  incompleteThreads: z.array(thread.pick({ schema: true, threadId: true })),
  failures,
});

export const wrapperDatabase = {
  database: text
    .optional()
    .describe(
      "`current_database() || '/' || extract(epoch from pg_postmaster_start_time())` on the saver's connection. Another than the server's is refused.",
    ),
};

export const recallRequest = {
  ...wrapperDatabase,
  setUp: z.boolean().default(false).describe("Only let new roles call `coldthread.saver_call`, and restore nothing."),
  namespace: text.default(""),
  history: z.boolean().default(false).describe("The call listed the history, so a trimmed thread needs its archive."),
  needs: text.optional().describe("The checkpoint that the call asked for, or the parent of the one it read or wrote."),
  own: text.optional().describe("The checkpoint that the call read or wrote."),
  found: z.boolean().default(false).describe("The call was a read, and found something."),
};

export const recall = z.object({
  outcome: z
    .enum(["live", "restored", "forgotten"])
    .describe("`live`: live or new, and nothing was done. `restored`: read again. `forgotten`: it stays away."),
  epoch: count.describe("A reading stands only if this is what it was before the reading. 0 for a thread never moved."),
  hidden: z
    .boolean()
    .optional()
    .describe("The rows are a deleted chat's, and a pause keeps them: give the user nothing."),
});

export const forgotten = z.object({
  schema: z.string(),
  threadId: z.string(),
  generation: count.nullable(),
  hidden: z.boolean().optional().describe("A pause keeps its rows in Postgres for now."),
});

export const preserved = z.object({
  removable: z.boolean().describe("A verified archive has its rows. If false, they must stay in Postgres for now."),
});

export const verification = z.object({
  checked: count,
  damaged: count,
  cold: count.describe("In a cold storage class, so not read."),
  failed: count,
  damages: z.array(z.object({ generation: count, key: z.string(), message: z.string() })),
  failures,
});

export const personFilter = z.strictObject(threadFilter).pick({ schema: true, where: true, since: true, until: true });

const personHold = hold.pick({ case: true, reason: true, placedBy: true, placedAt: true, filter: true }).extend({
  own: z.boolean().describe("The filter is just these labels."),
  schemas: z.array(z.string()).describe("Where it is in force."),
  threads: count.describe("How many of the selected threads it covers."),
  named: z.array(thread.pick({ schema: true, threadId: true })).describe("Those threads, if it has no filter."),
});
export type PersonHold = z.infer<typeof personHold>;

const personThread = thread.extend({ owned: z.boolean(), erasureWaiting: z.boolean() });
export type PersonThread = z.infer<typeof personThread>;

export const person = z.object({
  threads: count,
  owned: count.describe("Of those, the ones that an erasure by these labels takes."),
  held: count,
  unlabelled,
  holds: z.array(personHold),
  items: z.array(personThread).describe("The 500 most recently active at most."),
});
export type Person = z.infer<typeof person>;
