import { DamagedError, KeyError, NotFoundError, NotReadyError, UsageError } from "../../errors.js";
import { readMarker } from "../../store/marker.js";
import type { Context } from "../context.js";
import { requireOwnMarker } from "../storage/ownership.js";

/** After one thread has failed: whether the cause is the settings, the database or the store, so that all would. */
export async function stopsEveryThread(context: Context, error: unknown): Promise<boolean> {
  // Other archives may be plain, or have another key.
  if (error instanceof KeyError) return false;
  if (error instanceof UsageError) return true;
  if (error instanceof DamagedError || error instanceof NotFoundError || error instanceof NotReadyError) return false;
  try {
    const store = await context.store();
    await requireOwnMarker(context, store, await readMarker(store));
    return false;
  } catch {
    return true;
  }
}
