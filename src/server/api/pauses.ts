import { z } from "zod";
import { count, reasonAndCase, time } from "./fields.js";

export const pause = z.object({ id: count, since: time, by: z.string(), reason: z.string() }).meta({ id: "Pause" });
export type Pause = z.infer<typeof pause>;

export const standing = z.array(pause).describe("The pauses that stand, oldest first.");

export const paused = z.object({ paused: z.boolean(), pauseId: count, pauses: standing });

export const resumeRequest = z.strictObject({
  ...reasonAndCase,
  pauseId: z.int32().min(1).optional().describe("The pause to lift. Needed if there are several."),
});

export const resumed = z.object({
  paused: z.boolean().describe("Another pause still stands."),
  wasPaused: z.boolean(),
  lifted: pause.nullable(),
  pauses: standing,
});
