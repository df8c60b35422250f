import { earliest, latest } from "../../checkpoints/activity.js";
import type { Retention } from "../../settings/settings.js";

/** When the retention of the planned archives ends, and for how many it would be over from the start. */
export interface RetainedSpan {
  earliest: Date | null;
  latest: Date | null;
  alreadyPast: number;
}

export interface RetentionOutlook extends Retention, RetainedSpan {
  /** `expire` spares every archive of this sweep until then. */
  graceUntil: Date;
  /** From when `expire` may destroy the first of them. Null if it never may. */
  firstDestruction: Date | null;
}

export function noSpan(): RetainedSpan {
  return { earliest: null, latest: null, alreadyPast: 0 };
}

export function extendSpan(span: RetainedSpan, retainUntil: Date, now: Date): void {
  span.earliest = earliest([retainUntil, span.earliest ?? retainUntil]);
  span.latest = latest([retainUntil, span.latest ?? retainUntil]);
  if (retainUntil <= now) span.alreadyPast++;
}

export function retentionOutlook(retention: Retention, span: RetainedSpan, now: Date): RetentionOutlook {
  const graceUntil = new Date(now.getTime() + retention.grace);
  const firstDestruction = retention.thenDelete && span.earliest ? latest([span.earliest, graceUntil]) : null;
  return { ...retention, ...span, graceUntil, firstDestruction };
}
