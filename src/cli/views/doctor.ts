import type { DoctorReport } from "../../operations/doctor.js";
import { counted, quoted } from "../../text.js";
import { row } from "../output.js";

const MARKS = { ok: "ok", warning: "warning", failure: "FAILED" };

export function describeChecks({ checks, failures, warnings }: DoctorReport): string[] {
  const widths = [7, Math.max(...checks.map(({ name }) => name.length))];
  const lines = checks.flatMap(({ name, schema, status, message, hint }, index) => [
    ...(schema === (checks[index - 1]?.schema ?? null) ? [] : ["", ...(schema ? [`Schema ${quoted(schema)}`] : [])]),
    row([MARKS[status], name, message], widths),
    ...(hint ? [row(["", "", `→ ${hint}`], widths)] : []),
  ]);
  const found = `${counted(failures, "failure")}, ${counted(warnings, "warning")}.`;
  const next = failures > 0 ? "Run it again once they are mended: a failure can hide others." : "Ready to archive.";
  return [...lines, "", `${found} ${next}`];
}
