import type { Cursor } from "../../catalog/cursors.js";
import type { Batch } from "./batches.js";
import type { SweepReport } from "./report.js";

/** How far a sweep has got, as plain JSON: enough for another process to carry it on. */
export interface Place {
  /** Where its round began. */
  cursor: Cursor | undefined;
  /** The last thread that it put in a batch, unless that has been erased since. */
  after: Cursor | undefined;
  /** Threads put in batches, which is what a limit counts. */
  taken: number;
  /** Batches whose outcomes are not in `report` yet. */
  running: Batch[];
  report: SweepReport;
}
