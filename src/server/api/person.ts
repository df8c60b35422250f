import { z } from "zod";
import { count, unlabelled } from "./common.js";
import { hold } from "./compliance.js";
import { thread, threadFilter } from "./threads.js";

export const personFilter = z.strictObject(threadFilter).pick({ schema: true, where: true, since: true, until: true });

const personHold = hold.pick({ case: true, reason: true, placedBy: true, placedAt: true, filter: true }).extend({
  own: z.boolean().describe("The filter is just these labels."),
  schemas: z.array(z.string()).describe("Where it is in force."),
  threads: count.describe("How many of the selected threads it covers."),
  named: z.array(thread.pick({ schema: true, threadId: true })).describe("Those threads, if it has no filter."),
});
export type PersonHold = z.infer<typeof personHold>;

const personThread = thread.extend({ owned: z.boolean(), erasureWaiting: z.boolean() });
export type PersonThread = z.infer<typeof personThread>;

export const person = z.object({
  threads: count,
  owned: count.describe("Of those, the ones that an erasure by these labels takes."),
  held: count,
  unlabelled,
  holds: z.array(personHold),
  items: z.array(personThread).describe("The 500 most recently active at most."),
});
export type Person = z.infer<typeof person>;
