import { counted } from "../../src/base/text.js";
import type { Thread } from "../../src/server/api/index.js";
import { call } from "../api/client.js";
import { sentence } from "../format.js";
import { Name } from "../ui/text.js";
import type { Address } from "../ui/threads.js";
import type { Action } from "./dialog.js";
import { follow, RESTORED } from "./jobs.js";

export function restore({ schema, threadId, status }: Thread): Action {
  const forgotten = status === "forgotten";
  return {
    label: "Restore",
    icon: "restore",
    needs: "restore",
    title: "Restore this thread",
    about: (
      <>
        Puts <Name text={threadId} /> back in the live database exactly as it was. You do not need this to read it.
      </>
    ),
    fields: forgotten && (
      <label class="check">
        <input type="checkbox" required />I understand that its user deleted this chat, and will see it again
      </label>
    ),
    confirm: "Restore",
    async run(attempt) {
      const body = { schema, threadId, ...attempt.grounds, evenIfForgotten: forgotten };
      const { outcome, job } = await call("restore", { body });
      if (job) return follow(job, attempt);
      return outcome === "live" ? { tone: "good", title: "The thread is live already" } : RESTORED;
    },
  };
}

export function verify({ schema, threadId }: Address): Action {
  return {
    label: "Check again",
    icon: "shield",
    needs: "verify",
    title: "Check the archives",
    about:
      "Reads every archive of this thread from storage, and compares it with the checksums taken when it was made.",
    asksNothing: true,
    confirm: "Check",
    async run() {
      const { checked, cold, damages, failures } = await call("verify", { body: { schema, threadId } });
      const [fault] = [...damages, ...failures];
      if (fault) {
        const title = damages.length > 0 ? `${counted(damages.length, "archive")} damaged` : "The check did not finish";
        return { tone: "bad", title, text: sentence(fault.message) };
      }
      const text = cold > 0 ? `${counted(cold, "archive")} in cold storage could not be read.` : undefined;
      return {
        tone: cold > 0 ? "warn" : "good",
        title: `${counted(checked, "archive")} checked, no damage found`,
        text,
      };
    },
  };
}
