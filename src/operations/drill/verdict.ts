import type { Comparison, TableComparison } from "../../checkpoints/compare.js";
import { perTable, TABLE_NAMES, type TableName, totalOf } from "../../checkpoints/tables.js";
import { counted } from "../../text.js";

/** `movedOn` and `countsOnly` are not failures. `different` and `damaged` are. */
export type Verdict = "identical" | "movedOn" | "countsOnly" | "different" | "damaged";

export interface Finding {
  verdict: Verdict;
  detail: string;
  /** How many restored rows equalled a live row in every column. */
  matchedRows: number;
}

export interface Circumstances {
  shallow: boolean;
  /** The catalog says that coldthread has deleted rows of the thread. */
  deleted: boolean;
}

type Count = Exclude<keyof TableComparison, "changedColumns">;

/** A difference is let pass only where the runtime or coldthread itself would have made it. */
export function weigh(comparison: Comparison, circumstances: Circumstances): Finding {
  const { tables, advanced, unmatchedColumns } = comparison;
  const sum = (count: Count): number => totalOf(perTable((table) => tables[table][count]));
  const finding = (verdict: Verdict, detail: string): Finding => ({ verdict, detail, matchedRows: sum("same") });
  if (sum("live") === 0) return withoutLiveRows(sum("restored"));
  const sharesCheckpoint = tables.checkpoints.same + tables.checkpoints.changed > 0;
  if (advanced && (circumstances.shallow || !sharesCheckpoint)) {
    return finding("movedOn", `newer checkpoints have replaced the archived ones; ${sum("same")} rows still match`);
  }
  const faults = TABLE_NAMES.flatMap((table) => unexplained(table, comparison, circumstances.deleted));
  if (faults.length > 0) return finding("different", faults.join("; "));

  const since = Object.entries({ added: sum("onlyLive"), overwritten: sum("changed"), removed: sum("onlyRestored") })
    .filter(([, count]) => count > 0)
    .map(([what, count]) => `${count} ${what}`);
  if (unmatchedColumns.length > 0) since.push(`columns added or dropped (${unmatchedColumns.join(", ")})`);
  return since.length === 0
    ? finding("identical", counted(sum("same"), "row"))
    : finding("movedOn", `${sum("same")} rows match; since the copy: ${since.join(", ")}`);
}

export function withoutLiveRows(restored: number): Finding {
  return { verdict: "countsOnly", detail: `${counted(restored, "row")} restored, as the archive says`, matchedRows: 0 };
}

function unexplained(table: TableName, { tables, advanced }: Comparison, deleted: boolean): string[] {
  const { changed, overwritten, changedColumns, onlyLive, onlyLiveEarlier, onlyRestored } = tables[table];
  // A run adds writes to the head, or to the checkpoint that it forks from, and all else with a newer checkpoint.
  const lacking =
    table === "checkpoint_writes" ? (advanced ? 0 : onlyLiveEarlier) : advanced ? onlyLiveEarlier : onlyLive;
  const faults: [number, string][] = [
    [changed - overwritten, `with another ${changedColumns.join(", ")}`],
    [lacking, "that the archive lacks"],
    [advanced || deleted ? 0 : onlyRestored, "that only the archive has"],
  ];
  return faults.filter(([count]) => count > 0).map(([count, what]) => `${table}: ${counted(count, "row")} ${what}`);
}
