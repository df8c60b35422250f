import type { ThreadState } from "../settings/settings.js";

/** What a thread's rows say about it. */
export interface ThreadFacts {
  threadId: string;
  state: ThreadState;
  /** Null where no row has a time. */
  firstActivity: Date | null;
  lastActivity: Date | null;
  /** The newest checkpoint of any root namespace. */
  headCheckpointId: string | null;
  /** The row in `policy.table`: null if it lists no such thread, absent if there is no such table. */
  listed?: Listing | null;
}

/** What the application's own table says of a thread. */
export interface Listing {
  status: string | null;
  updatedAt: Date | null;
}
