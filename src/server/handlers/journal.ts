import { z } from "zod";
import { describeDetails, journalPage } from "../../compliance/list-journal.js";
import type { ReportLine } from "../../compliance/report.js";
import { report } from "../../compliance/report.js";
import { AttachedCsv, CSV_HEADER, csvRow, renderReport } from "../../compliance/report-files.js";
import { verifyJournal } from "../../compliance/verify-journal.js";
import { download, fileName } from "../download.js";
import { fromCursor, toCursor } from "../input.js";
import type { Handlers } from "./call.js";
import { periodOf } from "./period.js";

const journalPlace = z.object({ seq: z.int().min(0) });
const REPORT_TYPES = { json: "application/json", html: "text/html; charset=utf-8", csv: "text/csv; charset=utf-8" };

export const journalHandlers = {
  async journal({ context, query }) {
    const { threadId, actor, action, limit } = query;
    const filter = {
      ...periodOf(query),
      actor,
      actions: action,
      case: query.case,
      threadIds: threadId === undefined ? undefined : [threadId],
    };
    const after = fromCursor(journalPlace, query.cursor)?.seq;
    const { entries, next } = await journalPage(context, filter, { after, limit, newestFirst: true });
    const items = entries.map((entry) => ({ ...entry, summary: describeDetails(entry) }));
    return { items, nextCursor: next === null ? null : toCursor({ seq: next }) };
  },

  verifyJournal: ({ context }) => verifyJournal(context),

  report({ context, query, response }) {
    const { format } = query;
    return download(response, { type: REPORT_TYPES[format], name: fileName("report", format) }, async (write) => {
      // It goes out with the first line, so that a failure before that can still be told.
      let header = CSV_HEADER;
      const attached = new AttachedCsv();
      const onLine = async (line: ReportLine): Promise<void> => {
        if (format === "html") attached.add(line);
        if (format !== "csv") return;
        await write(header + csvRow(line));
        header = "";
      };
      const result = await report(context, periodOf(query), onLine, ({ sound, faults }) => {
        response.setHeader("Coldthread-Journal", sound ? "sound" : faults.length > 0 ? "damaged" : "uncopied");
      });
      if (format === "csv") await write(header);
      else await write(format === "html" ? renderReport(result, attached.text) : JSON.stringify(result));
    });
  },
} satisfies Partial<Handlers>;
