import { z } from "zod";
import type { JobView } from "../../../workers/job-tracker.js";
import { readRuns } from "../../catalog/runs.js";
import { hasPermission, requirePermission } from "../http/authenticator.js";
import { jsonReply } from "../http/replies.js";
import { fromCursor, type Http, slicePage, toCursor } from "../http/requests.js";
import type { Answer, Handlers, Services } from "./call.js";

type SweepRoute = "sweep" | "runs" | "jobs" | "job" | "retryJob";

const runCursor = z.object({ before: z.int32() });

export function sweepHandlers({ jobs }: Services): Handlers<SweepRoute> {
  return {
    async sweep({ context, query, body, http }) {
      return jobReply(http, await jobs.sweep(context, { reason: body.reason, wait: query.wait }));
    },

    async runs({ context, query: { cursor, limit } }) {
      const runs = await readRuns(context.db, limit + 1, fromCursor(runCursor, cursor));
      const nextCursor = runs.length > limit ? toCursor({ before: runs[limit - 1]?.id }) : null;
      return { items: runs.slice(0, limit), nextCursor };
    },

    async jobs({ context, query }) {
      const wanted: string[] | undefined = query.status;
      const listed = (await jobs.list(context)).filter(({ status }) => wanted?.includes(status) ?? true);
      return slicePage(listed, query);
    },

    job({ context, caller, id }) {
      // A restore job's id is made from its thread's id, so only a caller who knows that thread can ask for it.
      if (!(id.startsWith("restore-") && hasPermission(caller, "restore"))) requirePermission(caller, "view");
      return jobs.find(context, id);
    },

    retryJob: async ({ context, id, http }) => jobReply(http, await jobs.retry(context, id)),
  };
}

function jobReply(http: Http, job: JobView): Response {
  return jsonReply(http, job satisfies Answer<"job">, job.finishedAt ? 200 : 202);
}
