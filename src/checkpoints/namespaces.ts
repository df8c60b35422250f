import { objectOrNull } from "../db/sql.js";
import { type Layout, tableOf } from "./layout.js";

/*
 * A root is the namespace of a graph that no other graph called: `''`, or one that the application chose. Its name
 * does not tell it from a subgraph's, since a subgraph with a memory of its own has no task id in its name.
 */

/**
 * SQL: whether the checkpoint row `r` shows its namespace to be a root. A run names its callers in `parents`. Two
 * kinds of checkpoint name none even in a subgraph: an edit of one that has not run yet, and the placeholder (step -2)
 * on which durability `exit` hangs a DeltaChannel's first writes.
 */
export function showsRoot(r: string): string {
  const metadata = `${r}.metadata::jsonb`;
  return `(${r}.checkpoint_ns = '' or coalesce(${metadata}->'parents' = '{}'
    and ${metadata}->>'source' in ('input', 'loop') and ${metadata}->'step' <> '-2', false))`;
}

/** SQL: a thread's roots other than `''`, as `text[]`. `id` has the type of `thread_id`. */
export function namedRoots(layout: Layout, id: string): string {
  return `array(select distinct n.checkpoint_ns::text collate "default" from ${tableOf(layout, "checkpoints")} n
    where n.thread_id = ${id} and n.checkpoint_ns > '' and ${showsRoot("n")})`;
}

/** SQL: the root checkpoint from which the subgraph of checkpoint row `r` was called. It is the oldest of its callers. */
export function rootCaller(r: string): string {
  return `(select min(value collate "C") from jsonb_each_text(${objectOrNull(`${r}.metadata::jsonb->'parents'`)}))`;
}
