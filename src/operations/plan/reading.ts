import { type CatalogAccess, catalogAccess } from "../../catalog/access.js";
import { type Layout, readLayout } from "../../checkpoints/layout.js";
import { databaseTime } from "../../db/clock.js";
import type { Choice } from "../../policy/choice.js";
import type { Context } from "../context.js";
import { type Judging, rulesOf } from "../rules/judge.js";
import { sweptSchemas } from "../schemas.js";

export interface Reading {
  layouts: Layout[];
  catalog: CatalogAccess;
  judging: Judging;
}

/** What `plan` and `stats` start from. It needs no store, no catalog, and no privilege but SELECT. */
export async function beginReading({ db, settings }: Context, choice: Choice, asOf?: Date): Promise<Reading> {
  const layouts: Layout[] = [];
  for (const schema of await sweptSchemas({ db, settings })) layouts.push(await readLayout(db, schema));
  const catalog = await catalogAccess(db);
  const now = asOf ?? (await databaseTime(db));
  return {
    layouts,
    catalog,
    judging: { rules: rulesOf(settings), choice, now, withoutCatalog: catalog !== "readable" },
  };
}
