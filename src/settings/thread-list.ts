// Reads the file of `--threads-from`: finds the header if there is one, then takes an id from each row.

import { createReadStream } from "node:fs";
import { CsvError, parse } from "csv-parse/sync";
import { UsageError } from "../base/errors.js";
import { MAX_THREAD_IDS } from "./id-limits.js";
import { decodeText, lineAt, tooLarge, unreadable } from "./text-file.js";
import { quote, spelledOut } from "./wording.js";

export const MAX_LIST_BYTES = 50_000_000;

/** The separator of a file with one column: decoded text never holds it. */
const NO_SEPARATOR = "\0";

/** Spaces around a cell are dropped unless they are inside its quotes. */
const DIALECT = { record_delimiter: "\n", trim: true, relax_quotes: true, relax_column_count: true };

/** The ids in a plain list or a CSV, in order and each once; never none. `-` is standard input. */
export async function readThreadList(path: string): Promise<string[]> {
  if (path === "") throw new UsageError("--threads-from is empty", { hint: "Name a file, or - for standard input." });
  const name = path === "-" ? "standard input" : spelledOut(path);
  const chunks: Buffer[] = [];
  let length = 0;
  try {
    for await (const chunk of path === "-" ? process.stdin : createReadStream(path)) {
      chunks.push(chunk);
      length += chunk.length;
      if (length > MAX_LIST_BYTES) break;
    }
  } catch (error) {
    throw unreadable(name, error);
  }
  if (length > MAX_LIST_BYTES) throw tooLarge(name, MAX_LIST_BYTES, "Split the list, or remove its other columns.");
  return parseThreadList(decodeText(Buffer.concat(chunks), name), name);
}

const AS_FLAG = "If that really is the id, pass it with --thread.";

/** Cells that are more likely an accident than an id. */
const UNLIKELY_IDS: [pattern: RegExp, cause: string, hint: string][] = [
  [
    /^\d([.,]\d+)?E\+\d+$/i,
    "is a number that a spreadsheet has rounded",
    "Import the column as text and save it again.",
  ],
  [/^#(N\/A|REF!|VALUE!|NAME\?|DIV\/0!|NUM!|NULL!)$/, "is a spreadsheet error", "Fix the formula."],
  [/^[“„‘].*[”“’]$/, "is in curly quotes", "Remove them, or use straight quotes."],
  [/^\p{Cf}|\p{Cf}$/u, "starts or ends with an invisible character", "Retype it."],
  [/^(\(\d+ rows?\)|-{3,}[-+]*)$/, "is part of a table drawn by psql", "Run psql with --csv."],
  [/^(\[|\{|\["[^"]*"\]|\{"[^"]*":.*\})$/, "looks like JSON", "Give one id a line."],
];

/** The ids in the text of a plain list or a CSV, in order and each once. `name` names the file in errors. */
export function parseThreadList(whole: string, name: string): string[] {
  refuseTooManyLines(whole, name);
  const declaration = /^"?sep=(.)"?[,;\t]*$/im.exec(whole.slice(0, 200).split("\n", 1)[0] ?? "");
  const text = whole.slice(declaration?.[0].length ?? 0);
  const header = findHeader(text, declaration?.[1], name);
  if (!header) refuseColumns(text, declaration?.[1], name);

  const skipped = header?.line ?? 0;
  const body = text.slice(text.split("\n", skipped).reduce((length, line) => length + line.length + 1, 0));
  const separator = header && header.cells.length > 1 ? header.separator : NO_SEPARATOR;
  const ids = new Set<string>();
  eachRow(body, { name, separator, firstLine: skipped + 1 }, (cells, line) => {
    // Exports that were joined end to end repeat their header.
    const named = cells.findIndex(isThreadIdHeading);
    if (named < 0) ids.add(readId(cells, header, `${name}:${line}`));
    else if (named !== header?.column) {
      throw new UsageError(`${name}:${line}: this looks like another header`, {
        hint: "Keep one header, on the first line of the file.",
      });
    }
  });
  if (ids.size === 0)
    throw new UsageError(`${name} lists no thread ids`, { hint: "Give at least one id, one a line." });
  return [...ids];
}

/** It counts lines, since parsing millions of them only to refuse them would take many seconds. */
function refuseTooManyLines(text: string, name: string): void {
  const filledLine = /\S[^\n]*/g;
  for (let lines = 1; filledLine.test(text); lines++) {
    if (lines <= MAX_THREAD_IDS + MAX_HEADER_LINE) continue;
    throw new UsageError(`${name} has more than ${MAX_THREAD_IDS.toLocaleString("en-US")} lines`, {
      hint: "Split the list, or choose threads by label or age.",
    });
  }
}

/** With no header, a separator outside quotes may divide columns or be part of an id. */
function refuseColumns(text: string, declared: string | undefined, name: string): void {
  for (const { 0: line, index: offset } of text.matchAll(/[^\n]+/g)) {
    const content = line.trim();
    const divided = /[,;\t]/.test(content) || (declared !== undefined && content.includes(declared));
    if (divided && !(/^".*"$/.test(content) && !content.slice(1, -1).replaceAll('""', "").includes('"'))) {
      throw new UsageError(
        `${name}:${lineAt(text, offset)}: the line could be several columns or one id, and no header names a thread id column`,
        {
          hint: "Add a header with that column named thread_id. If each line is one id, make thread_id the first line.",
        },
      );
    }
  }
}

function readId(cells: string[], header: Header | undefined, place: string): string {
  const refuse = (cause: string, hint: string): never => {
    throw new UsageError(`${place}: ${cause}`, { hint });
  };
  const width = header?.cells.length ?? 1;
  if (cells.slice(width).some((cell) => cell !== "")) {
    refuse(`the row has ${cells.length} cells and the header has ${width}`, "Quote any cell that holds the separator.");
  }
  const cell = cells[header?.column ?? 0] ?? "";
  // ="007" is how exports stop a spreadsheet from reading an id as a number.
  const id = /^="([^"]*)"$/.exec(cell)?.[1] ?? cell;
  if (id.trim() === "") refuse("the row has no thread id", "Fill it in, or remove the row.");
  if (id.includes("\n")) refuse("the thread id runs over several lines", `Look for a stray quote. ${AS_FLAG}`);
  const unlikely = UNLIKELY_IDS.find(([pattern]) => pattern.test(id));
  return unlikely ? refuse(`${quote(id)} ${unlikely[1]}`, `${unlikely[2]} ${AS_FLAG}`) : id;
}

interface Header {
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
const THREAD_ID_NAME = /^threadids?$/;
/** Best first. */
const COLUMN_NAMES = [THREAD_ID_NAME, /^threads?$/, /^ids?$/];

const normalName = (cell: string): string => cell.toLowerCase().replace(/[\s\p{Cf}_.:*#“”-]/gu, "");

/** The row that names the thread id column, if one does. `declared` is the separator of a `sep=` line. */
function findHeader(text: string, declared: string | undefined, name: string): Header | undefined {
  const lines = text.split("\n", MAX_HEADER_LINE);
  const candidates = lines.flatMap((line, index) =>
    (line.length > MAX_HEADER_LENGTH || !/thread|id/i.test(line) ? [] : declared ? [declared] : SEPARATORS)
      .flatMap((separator) => asHeader(splitLine(line, separator), separator, index + 1))
      .sort((a, b) => b.cells.length - a.cells.length),
  );
  const header = candidates.find(isNamedThreadId) ?? candidates[0];
  if (!header) return undefined;

  const refuse = (cause: string, hint: string): never => {
    throw new UsageError(`${name}:${header.line}: ${cause}`, { hint });
  };
  const names = header.cells.map(normalName);
  const chosen = names[header.column] ?? "";
  const duplicate = names.findIndex(
    (other, column) =>
      column !== header.column && (other === chosen || (!chosen.includes("thread") && other.includes("thread"))),
  );
  if (duplicate >= 0) {
    refuse(
      `columns ${header.column + 1} and ${duplicate + 1} could both hold the thread ids`,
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
  const names = cells.map(normalName);
  const column = COLUMN_NAMES.map((pattern) => names.findIndex((cell) => pattern.test(cell))).find((at) => at >= 0);
  if (column === undefined) return [];
  const header = { line, separator, cells, column };
  // Ids such as "thread|42" are common, and files separated by bars are not.
  return separator === "|" && !isNamedThreadId(header) ? [] : [header];
}

function isNamedThreadId({ cells, column }: Header): boolean {
  return isThreadIdHeading(cells[column] ?? "");
}

function isThreadIdHeading(cell: string): boolean {
  return cell.length < 16 && THREAD_ID_NAME.test(normalName(cell));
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
  return isNamedThreadId(header) ? prose || (setApart && titles.length === 1) : prose && setApart;
}

/** The cells of one line; none where its quoting is broken. */
function splitLine(line: string, separator: string): string[] {
  try {
    return parse(line, { ...DIALECT, delimiter: separator })[0] ?? [];
  } catch (error) {
    if (error instanceof CsvError) return [];
    throw error;
  }
}

/** Visits each row that is not blank, with the line that it starts on. `text` starts on `firstLine` of the file. */
function eachRow(
  text: string,
  file: { name: string; separator: string; firstLine: number },
  visit: (cells: string[], line: number) => void,
): void {
  let previous = { lines: 0, empty_lines: 0 };
  const lineAfter = (emptyLines: number): number => file.firstLine + previous.lines + emptyLines - previous.empty_lines;
  const onRecord = (cells: string[], info: typeof previous): null => {
    if (cells.some((cell) => cell.trim() !== "")) visit(cells, lineAfter(info.empty_lines));
    previous = info;
    return null;
  };
  try {
    parse(text, { ...DIALECT, delimiter: file.separator, skip_empty_lines: true, on_record: onRecord });
  } catch (error) {
    if (!(error instanceof CsvError)) throw error;
    throw new UsageError(
      `${file.name}:${lineAfter(Number(error.empty_lines))}: a quote is not closed, or text follows it`,
      {
        hint: 'Put the whole cell in quotes and double each quote inside it: "say ""hi""".',
      },
    );
  }
}
