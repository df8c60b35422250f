import { CsvError, parse } from "csv-parse/sync";
import { UsageError } from "../base/errors.js";

/** The separator of a file with one column: decoded text never holds it. */
export const NO_SEPARATOR = "\0";

/** Spaces around a cell are dropped unless they are inside its quotes. */
const DIALECT = { record_delimiter: "\n", trim: true, relax_quotes: true, relax_column_count: true };

/** The cells of one line; none where its quoting is broken. */
export function splitLine(line: string, separator: string): string[] {
  try {
    return parse(line, { ...DIALECT, delimiter: separator })[0] ?? [];
  } catch (error) {
    if (error instanceof CsvError) return [];
    throw error;
  }
}

/** Visits each row that is not blank, with the line that it starts on. `text` starts on `firstLine` of the file. */
export function eachRow(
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
