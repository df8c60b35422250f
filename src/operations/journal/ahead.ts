import { knowsCopy, lastCopy } from "../../catalog/journal-copies.js";
import type { Sql } from "../../db/sql.js";
import type { Store } from "../../store/store.js";
import { listCopies } from "./names.js";

/**
 * Whether the store has entries that the catalog lacks. Copies follow one another without a gap, so it is enough to
 * look where the catalog's last one begins and just after its end.
 */
export async function storeIsAhead(sql: Sql, store: Store): Promise<boolean> {
  const last = await lastCopy(sql);
  for (const first of last ? [last.first, last.last + 1] : [1]) {
    // The catalog is asked after the store, since another process may have made this copy a moment ago.
    for await (const copy of listCopies(store, first)) if (!(await knowsCopy(sql, copy))) return true;
  }
  return false;
}
