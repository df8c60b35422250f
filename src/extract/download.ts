// Hands an extract to a sink, part by part, for a download. It keeps no state, so it cannot be brought up to date.

import { randomUUID } from "node:crypto";
import { ColdthreadError, fromProblem, jsonFor } from "../base/errors.js";
import { EXTRACT_RUN } from "../catalog/extracts.js";
import { appendJournal } from "../catalog/journal.js";
import type { BundleSink } from "../compliance/bundle.js";
import type { Context } from "../core/context.js";
import { recordReason } from "../core/journal.js";
import type { Watch } from "../core/outcomes.js";
import { checkSelection, selectedPages } from "../core/select.js";
import type { ExtractReport, ExtractRequest } from "./extract.js";
import { addCounts, PartBuilder, type RowCounts, tableFile } from "./part.js";
import { ExtractReader, openNewSelection, prepareCatalog } from "./read.js";
import { TABLES } from "./tables.js";

/** The last file of a download: an `ExtractReport`. */
const REPORT_FILE = "report.json";

export async function downloadExtract(
  context: Context,
  request: Omit<ExtractRequest, "out">,
  sink: BundleSink,
  watch: Watch = {},
): Promise<void> {
  const { format = "parquet" } = request;
  const salt = await prepareCatalog(context);
  const selections = await openNewSelection(context, checkSelection(request));
  const id = randomUUID();
  await recordReason(context, "extract", request.reason);
  const details = { extract: id, format, to: "download" };
  await appendJournal(context.db, context.author, [{ action: EXTRACT_RUN, details }]);

  const reader = new ExtractReader(context, { id, salt }, watch);
  const parts: RowCounts[] = [];
  const totals = { bytes: 0, unlabelled: 0 };
  let builder = new PartBuilder();
  const sendPart = async (): Promise<void> => {
    parts.push(builder.counts());
    for (const table of TABLES) {
      const content = builder.encode(format, table);
      await addFile(sink, tableFile({ id, format }, table, parts.length), content);
      totals.bytes += content.length;
    }
    builder = new PartBuilder();
  };
  for (const selection of selections) {
    for await (const page of selectedPages(context, [selection], totals)) {
      const threadIds = page.map(({ threadId }) => threadId);
      for await (const { rows } of reader.readThreads(selection, threadIds)) {
        builder.add(rows);
        if (builder.fill >= 1) await sendPart();
      }
      if (!reader.stopped) continue;
      const cause = watch.signal?.aborted ? undefined : reader.unfinished.failures.at(-1);
      throw cause ? fromProblem(cause) : new ColdthreadError("The download was stopped");
    }
  }
  if (builder.fill > 0 || parts.length === 0) await sendPart();

  const { failed, failures } = reader.unfinished;
  const report: ExtractReport = {
    ...{ extract: id, format, ...addCounts(parts), ...totals },
    ...{ read: reader.read, removed: 0, failed, failures, finished: true },
  };
  await addFile(sink, REPORT_FILE, Buffer.from(`${jsonFor("api", report)}\n`));
  await sink.finish();
}

function addFile(sink: BundleSink, name: string, content: Buffer): Promise<void> {
  async function* body(): AsyncGenerator<Buffer> {
    yield content;
  }
  return sink.add(name, content.length, body());
}
