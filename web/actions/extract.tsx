import { counted } from "../../src/base/text.js";
import type { BodyOf, QueryOf } from "../../src/server/api/index.js";
import { ApiError, fetchFile, save } from "../base/client.js";
import { count } from "../base/format.js";
import type { Where } from "../base/selection.js";
import { Facts } from "../ui/parts.js";
import { describeUnlabelled, FailedThreads } from "../ui/threads.js";
import type { Action, Outcome } from "./dialog.js";
import { filesOf } from "./export.js";

type Filter = Pick<
  QueryOf<"threads">,
  "schema" | "prefix" | "status" | "state" | "held" | "damaged" | "since" | "until"
>;

/** What the console shows of the download's `report.json`. */
interface Report extends Record<"threads" | "messages" | "toolCalls" | "incomplete" | "unlabelled" | "failed", number> {
  failures: { schema: string; threadId: string; message: string }[];
}

/** `filterOf` is called on confirming, since it throws for a filter that makes no sense. */
export function extractThreads(filterOf: () => Filter, where: Where): Action {
  return {
    label: "Download as tables",
    icon: "download",
    needs: "export",
    title: "Download as tables",
    about:
      "Downloads one file with every thread that the filters match, their messages and their tool calls, for DuckDB, Athena or Spark. A later erasure cannot reach the file, and its receipt will name this download.",
    fields: (
      <label class="field">
        Format
        <select name="format">
          <option value="parquet">Parquet</option>
          <option value="jsonl">JSON Lines</option>
        </select>
      </label>
    ),
    confirm: "Download",
    async run({ reasonAndCase, form }) {
      const format = form.get("format") === "jsonl" ? "jsonl" : "parquet";
      const body = { ...selectionOf(filterOf()), where, format, ...reasonAndCase } as const;
      const { file, content } = await fetchFile("extract", { body });
      const report = (await filesOf(content)).get("report.json");
      if (!report) throw new ApiError("failed", "The download is not whole, so nothing was saved. Try again.");
      save(file, content);
      return outcomeOf(file, JSON.parse(await report.text()), where);
    },
  };
}

function selectionOf({ schema, prefix, status, state, held, damaged, since, until }: Filter): BodyOf<"extract"> {
  const [statuses, states] = [[status ?? []].flat(), [state ?? []].flat()];
  return {
    ...{ schema, prefix, since, until, held: held === "true", damaged: damaged === "true" },
    statuses: statuses.length > 0 ? statuses : undefined,
    states: states.length > 0 ? states : undefined,
  };
}

function outcomeOf(file: string, report: Report, where: Where): Outcome {
  const { threads, messages, toolCalls, incomplete, unlabelled, failed, failures } = report;
  const body = (
    <>
      <div class="receipt">
        <Facts
          facts={[
            ["Threads", count(threads)],
            ["Messages", count(messages)],
            ["Tool calls", count(toolCalls)],
            ["Could not be read", failed > 0 && counted(failed, "thread")],
            ["Not complete", incomplete > 0 && `${counted(incomplete, "thread")}, each marked so`],
            ["Unlabelled", unlabelled > 0 && describeUnlabelled(unlabelled, where)],
          ]}
        />
      </div>
      <FailedThreads title="Could not be read" threads={failures} />
    </>
  );
  const text = `Look for ${file} among your downloads.`;
  if (failed > 0) return { tone: "bad", title: "The tables are ready, but conversations are missing", text, body };
  if (unlabelled + incomplete > 0)
    return { tone: "warn", title: "The tables are ready, but may not be all there is", text, body };
  return { tone: "good", title: "The tables are ready", text, body };
}
