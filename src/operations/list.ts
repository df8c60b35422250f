import { type ArchiveFilter, archivePages, type ListedArchive } from "../catalog/listing.js";
import { readThread, type ThreadStatus } from "../catalog/threads.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { noSuchArchive } from "./reading/chain.js";
import { requireIndexed } from "./reading/selected-threads.js";

/** The catalog's archives, in order of schema, thread and generation. */
export async function* list(context: Context, filter: ArchiveFilter = {}): AsyncGenerator<ListedArchive> {
  const scoped = { ...filter, schemas: filter.schemas ?? context.settings.schemas };
  await requireCatalog(context);
  await requireIndexed(context, scoped);
  for await (const page of archivePages(context.db, scoped)) yield* page;
}

/** The archive that `restore` would bring back, with the thread's standing and its other generations. */
export interface ThreadDetails extends ListedArchive {
  status: ThreadStatus;
  held: boolean;
  restoredAt: Date | null;
  generations: ListedArchive[];
}

export async function show(context: Context, threadId: string): Promise<ThreadDetails> {
  const { schema } = context.settings;
  const generations: ListedArchive[] = [];
  for await (const archive of list(context, { schemas: [schema], threadIds: [threadId] })) generations.push(archive);
  const { generation, held, restoredAt } = await readThread(context.db, schema, threadId);
  const current = generations.find((archive) => archive.generation === generation);
  if (!current) throw noSuchArchive({ schema, threadId });
  return { ...current, held, restoredAt, generations };
}
