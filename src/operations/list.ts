import { type ArchiveFilter, archivePages, countUnlabelled, type ListedArchive } from "../catalog/listing.js";
import { readThread, type ThreadStatus } from "../catalog/threads.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { noSuchArchive } from "./reading/chain.js";
import { openSource } from "./reading/source.js";
import { archiveFilterOf, chooseThread } from "./selection/choose.js";
import type { LabelCoverage } from "./selection/select.js";
import { describeThreads } from "./selection/summaries.js";

/** The catalog's archives, in order of schema, thread and generation. */
export async function* list(
  context: Context,
  filter: ArchiveFilter = {},
): AsyncGenerator<ListedArchive, LabelCoverage> {
  const scoped = await archiveFilterOf(context, filter);
  for await (const page of archivePages(context.db, scoped)) yield* page;
  return { unlabelled: await countUnlabelled(context.db, scoped) };
}

/** The archive that `restore` would bring back, with the thread's standing and its other generations. */
export interface ThreadDetails extends ListedArchive {
  status: ThreadStatus;
  held: boolean;
  restoredAt: Date | null;
  generations: ListedArchive[];
}

export async function show(context: Context, id: string): Promise<ThreadDetails> {
  await requireCatalog(context);
  const { schema, threadId } = await chooseThread(context, id);
  const generations: ListedArchive[] = [];
  for await (const archive of list(context, { schemas: [schema], threadIds: [threadId] })) generations.push(archive);
  const { generation, restoredAt } = await readThread(context.db, schema, threadId);
  const current = generations.find((archive) => archive.generation === generation);
  if (!current) throw noSuchArchive({ schema, threadId });
  const [described] = await describeThreads(context, await openSource(context, schema), [threadId]);
  const { held = false, status = current.status, labels = current.labels } = described?.summary ?? {};
  return { ...current, status, held, labels, restoredAt, generations };
}
