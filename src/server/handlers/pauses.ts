import { recordReason } from "../../core/journal.js";
import { pause, resume } from "../../core/pause.js";
import type { Handlers } from "./call.js";

export function pauseHandlers(): Handlers<"pause" | "resume"> {
  return {
    pause: ({ context, body }) => pause(context, body.reason),

    async resume({ context, body }) {
      await recordReason(context, "resume", body.reason);
      return resume(context, body);
    },
  };
}
