import { UsageError } from "../base/errors.js";
import { eachRow, NO_SEPARATOR } from "./csv.js";
import { lineAt } from "./text-file.js";
import { findHeader, type Header, namesThreadIds } from "./thread-list-header.js";
import { quote } from "./wording.js";

const AS_FLAG = "If that really is the id, pass it with --thread.";

/** Cells that are more likely an accident than an id. */
const SUSPECTS: [pattern: RegExp, cause: string, hint: string][] = [
  [
    /^\d([.,]\d+)?E\+\d+$/i,
    "is a number that a spreadsheet has rounded",
    "Import the column as text and save it again.",
  ],
  [/^#(N\/A|REF!|VALUE!|NAME\?|DIV\/0!|NUM!|NULL!)$/, "is a spreadsheet error", "Mend the formula."],
  [/^[“„‘].*[”“’]$/, "is in curly quotes", "Remove them, or use straight quotes."],
  [/^\p{Cf}|\p{Cf}$/u, "starts or ends with an invisible character", "Retype it."],
  [/^(\(\d+ rows?\)|-{3,}[-+]*)$/, "is part of a table drawn by psql", "Run psql with --csv."],
  [/^(\[|\{|\["[^"]*"\]|\{"[^"]*":.*\})$/, "looks like JSON", "Give one id a line."],
];

/** The ids in the text of a plain list or a CSV, in order and each once. `name` names the file in errors. */
export function parseThreadList(whole: string, name: string): string[] {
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
    const named = cells.findIndex(namesThreadIds);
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
  const suspect = SUSPECTS.find(([pattern]) => pattern.test(id));
  return suspect ? refuse(`${quote(id)} ${suspect[1]}`, `${suspect[2]} ${AS_FLAG}`) : id;
}
