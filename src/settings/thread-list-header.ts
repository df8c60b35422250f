import { UsageError } from "../base/errors.js";
import { NO_SEPARATOR, splitLine } from "./csv.js";

export interface Header {
  /** From 1. */
  line: number;
  separator: string;
  cells: string[];
  /** Of the thread ids. */
  column: number;
}

const MAX_HEADER_LINE = 50;
const MAX_HEADER_LENGTH = 20_000;
const SEPARATORS = [NO_SEPARATOR, ",", ";", "\t", "|"];
const CERTAIN_NAME = /^threadids?$/;
/** Best first. */
const NAMES = [CERTAIN_NAME, /^threads?$/, /^ids?$/];

const plain = (cell: string): string => cell.toLowerCase().replace(/[\s\p{Cf}_.:*#“”-]/gu, "");

/** The row that names the thread id column, if one does. `declared` is the separator of a `sep=` line. */
export function findHeader(text: string, declared: string | undefined, name: string): Header | undefined {
  const lines = text.split("\n", MAX_HEADER_LINE);
  const candidates = lines.flatMap((line, index) =>
    (line.length > MAX_HEADER_LENGTH || !/thread|id/i.test(line) ? [] : declared ? [declared] : SEPARATORS)
      .flatMap((separator) => asHeader(splitLine(line, separator), separator, index + 1))
      .sort((a, b) => b.cells.length - a.cells.length),
  );
  const header = candidates.find(isCertain) ?? candidates[0];
  if (!header) return undefined;

  const refuse = (cause: string, hint: string): never => {
    throw new UsageError(`${name}:${header.line}: ${cause}`, { hint });
  };
  const names = header.cells.map(plain);
  const chosen = names[header.column] ?? "";
  const rival = names.findIndex(
    (other, column) =>
      column !== header.column && (other === chosen || (!chosen.includes("thread") && other.includes("thread"))),
  );
  if (rival >= 0) {
    refuse(
      `columns ${header.column + 1} and ${rival + 1} could both hold the thread ids`,
      "Name only the right one thread_id.",
    );
  }
  if (!areTitles(lines.slice(0, header.line - 1), header)) {
    refuse(
      "this looks like a header, but the lines above it could be thread ids",
      "Make the first line of the file the header, with the column named thread_id.",
    );
  }
  return header;
}

function asHeader(cells: string[], separator: string, line: number): Header[] {
  const names = cells.map(plain);
  const column = NAMES.map((pattern) => names.findIndex((cell) => pattern.test(cell))).find((at) => at >= 0);
  if (column === undefined) return [];
  const header = { line, separator, cells, column };
  // Ids such as "thread|42" are common, and files separated by bars are not.
  return separator === "|" && !isCertain(header) ? [] : [header];
}

function isCertain({ cells, column }: Header): boolean {
  return namesThreadIds(cells[column] ?? "");
}

export function namesThreadIds(cell: string): boolean {
  return cell.length < 16 && CERTAIN_NAME.test(plain(cell));
}

/** Lines above the header are dropped, so they must not be data: a sort can move a header down, and an id can be "id". */
function areTitles(lines: string[], header: Header): boolean {
  const rows = lines.map((line) => splitLine(line, header.separator));
  const filled = (cells: string[]): number => cells.filter((cell) => cell !== "").length;
  const setApart = filled(rows.at(-1) ?? []) === 0;
  const isProse = (cell = ""): boolean => /^$|^#|\s|:$/.test(cell);
  if (filled(header.cells) > 1) {
    return setApart || rows.every((cells) => filled(cells) < 2 || isProse(cells[header.column]));
  }
  const titles = rows.filter((cells) => filled(cells) > 0);
  const prose = titles.every((cells) => isProse(cells[header.column]));
  if (titles.length === 0) return true;
  return isCertain(header) ? prose || (setApart && titles.length === 1) : prose && setApart;
}
