import { z } from "zod";
import { fromProblem, UsageError } from "../../base/errors.js";
import { type Hold, holdPages } from "../../catalog/holds.js";
import type { BundleSink } from "../../compliance/bundle.js";
import { eraseAll } from "../../compliance/erase.js";
import { cancelErasure, cancelErasures, erasePending, pendingErasures } from "../../compliance/erase-pending.js";
import { exportBundle } from "../../compliance/export.js";
import { placeHold, releaseHold } from "../../compliance/hold.js";
import { describeDetails, journalPage } from "../../compliance/list-journal.js";
import { describePerson } from "../../compliance/person.js";
import type { ErasureReceipt, Receipt } from "../../compliance/receipts.js";
import { erasureReceipt, erasureReceipts } from "../../compliance/receipts.js";
import type { ReportLine } from "../../compliance/report.js";
import { report } from "../../compliance/report.js";
import { AttachedCsv, CSV_HEADER, csvRow, renderReport } from "../../compliance/report-files.js";
import { verifyJournal } from "../../compliance/verify-journal.js";
import type { UnfinishedThreads } from "../../core/outcomes.js";
import { downloadExtract } from "../../extract/download.js";
import { TAR_END, tarHeader, tarPadding } from "../../format/tar.js";
import { parseWhere } from "../../settings/where.js";
import { text } from "../api/fields.js";
import { download, type Write } from "../http/replies.js";
import { fromCursor, periodOf, toCursor } from "../http/requests.js";
import type { Answer, Call, Handlers, Services } from "./call.js";

type HoldRoute = "holds" | "placeHold" | "releaseHold";
type ErasureRoute = "erase" | "erasureReceipts" | "erasePending" | "pendingErasures" | "cancelErasure";
type AuditRoute = "person" | "export" | "extract" | "journal" | "verifyJournal" | "report";

const holdCursor = z.object({
  schema: text,
  threadId: text.nullable(),
  id: z.guid(),
  placedAt: z.coerce.date().optional(),
});
const journalCursor = z.object({ seq: z.int().min(0) });
const REPORT_TYPES = { json: "application/json", html: "text/html; charset=utf-8", csv: "text/csv; charset=utf-8" };

export function complianceHandlers({ signingKey }: Services): Handlers<HoldRoute | ErasureRoute | AuditRoute> {
  return {
    person({ context, query }) {
      return describePerson(context, { where: parseWhere(query.where ?? []), ...periodOf(query) });
    },

    async holds({ context: { db, settings }, query }) {
      const { limit, threadId, search, order } = query;
      const filter = { schemas: settings.schemas, case: query.case, threadIds: asList(threadId), search, order };
      const holds: Hold[] = (await holdPages(db, filter, fromCursor(holdCursor, query.cursor)).next()).value ?? [];
      const last = holds.length > limit ? holds[limit - 1] : undefined;
      return { items: holds.slice(0, limit), nextCursor: last ? toCursor(holdCursor.parse(last)) : null };
    },

    async placeHold({ context, body }) {
      const placed = await placeHold(context, { ...body, ...periodOf(body) });
      return throwIfOnlyFailures(placed, placed.held + Number(placed.filter !== null));
    },

    async releaseHold({ context, body }) {
      const released = await releaseHold(context, { ...body, ...periodOf(body) });
      return throwIfOnlyFailures(released, released.released);
    },

    erase: async ({ context, body }) => describeErasure(await eraseAll(context, { ...body, ...periodOf(body) })),

    async erasureReceipts({ context, body }) {
      const found =
        body.id === undefined ? await erasureReceipts(context, body) : [await erasureReceipt(context, body.id)];
      return { items: found.map(describeErasure) };
    },

    pendingErasures: ({ context }) => pendingErasures(context),

    async erasePending({ context, body }) {
      const receipts: Receipt[] = [];
      for await (const receipt of erasePending(context, body.dryRun)) receipts.push(receipt);
      return { receipts };
    },

    async cancelErasure({ context, body: { threadId, where, reason } }) {
      if (threadId !== undefined && !where) return cancelErasure(context, { threadId, reason });
      if (threadId !== undefined || !where) throw new UsageError("Give either threadId or where");
      await cancelErasures(context, { where, reason });
      return { cancelled: true };
    },

    export({ context, body, http }) {
      return download(http, { kind: "evidence", extension: "tar", type: "application/x-tar" }, (write, signal) =>
        exportBundle(context, { ...body, ...periodOf(body), signingKey }, tarSink(write), { signal }),
      );
    },

    extract({ context, body, http }) {
      return download(http, { kind: "extract", extension: "tar", type: "application/x-tar" }, (write, signal) =>
        downloadExtract(context, { ...body, ...periodOf(body) }, tarSink(write), { signal }),
      );
    },

    async journal({ context, query }) {
      const { threadId, actor, action, limit } = query;
      const filter = { ...periodOf(query), actor, actions: action, case: query.case, threadIds: asList(threadId) };
      const after = fromCursor(journalCursor, query.cursor)?.seq;
      const { entries, next } = await journalPage(context, filter, { after, limit, newestFirst: true });
      const items = entries.map((entry) => ({ ...entry, summary: describeDetails(entry) }));
      return { items, nextCursor: next === null ? null : toCursor({ seq: next }) };
    },

    verifyJournal: ({ context }) => verifyJournal(context),
    report: downloadReport,
  };
}

function downloadReport({ context, query, http }: Call<"report">): Promise<Response> {
  const { format } = query;
  return download(http, { kind: "report", extension: format, type: REPORT_TYPES[format] }, async (write) => {
    // The CSV header goes out with the first line, so that a failure before then still gets its own status.
    let header = CSV_HEADER;
    const attached = new AttachedCsv();
    const onLine = async (line: ReportLine): Promise<void> => {
      if (format === "html") attached.add(line);
      if (format !== "csv") return;
      await write(header + csvRow(line));
      header = "";
    };
    const result = await report(context, periodOf(query), onLine, ({ sound, faults }) => {
      http.header("Coldthread-Journal", sound ? "sound" : faults.length > 0 ? "damaged" : "uncopied");
    });
    if (format === "csv") await write(header);
    else await write(format === "html" ? renderReport(result, attached.text) : JSON.stringify(result));
  });
}

/** Writes a bundle's files as one tar file. */
function tarSink(write: Write): BundleSink {
  return {
    async add(name, size, body) {
      await write(tarHeader({ name, size }));
      for await (const chunk of body) await write(chunk);
      await write(tarPadding(size));
    },
    finish: () => write(TAR_END),
    // What was sent cannot be taken back. The connection is broken instead.
    async abort() {},
  };
}

function asList(threadId: string | undefined): string[] | undefined {
  return threadId === undefined ? undefined : [threadId];
}

/** A request that failed for every thread must not get status 200. */
function throwIfOnlyFailures<T extends UnfinishedThreads>(result: T, succeeded: number): T {
  if (succeeded === 0 && result.failures[0]) throw fromProblem(result.failures[0]);
  return result;
}

function describeErasure({ threads, selection, ...whole }: ErasureReceipt): Answer<"erase"> {
  return { ...whole, selection: { ...selection }, receipts: threads };
}
