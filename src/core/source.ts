import { catalogVersion } from "../catalog/migrate.js";
import { findLayout, type Layout, readLayout } from "../checkpoints/layout.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";

/** Live threads can be read before `init`, and archives after LangGraph's tables are gone. */
export async function openSource(context: Context, schema: string): Promise<Source> {
  const hasCatalog = (await catalogVersion(context.db)) > 0;
  if (hasCatalog) await requireCatalog(context);
  return { schema, hasCatalog, layout: await (hasCatalog ? findLayout : readLayout)(context.db, schema) };
}

/** Where a schema's threads can be read from. Either part may be missing. */
export interface Source {
  schema: string;
  hasCatalog: boolean;
  layout: Layout | null;
}
