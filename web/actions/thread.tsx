import type { Thread } from "../../src/server/api/index.js";
import { counted } from "../../src/text.js";
import { call, download } from "../api/client.js";
import { Name } from "../ui/text.js";
import { plainly } from "../words.js";
import type { Action } from "./dialog.js";
import { follow, RESTORED } from "./jobs.js";

export type Address = Pick<Thread, "schema" | "threadId">;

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

export function exportEvidence({ schema, threadId }: Address): Action {
  return {
    label: "Export evidence",
    icon: "download",
    needs: "export",
    title: "Export evidence",
    about: (
      <>
        Downloads one file with the archives of <Name text={threadId} />, a transcript to read, its journal entries, and
        checksums. The file holds the whole conversation, and a later erasure cannot reach it.
      </>
    ),
    confirm: "Download",
    async run({ grounds }) {
      const file = await download("export", { body: { schema, threadIds: [threadId], ...grounds } });
      return { tone: "good", title: "The evidence is ready", text: `Look for ${file} among your downloads.` };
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
        return { tone: "bad", title, text: plainly(fault.message) };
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
