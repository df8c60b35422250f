// A part is some threads' rows, as one file in each table's folder. Only one part is in memory at a time.

import { type ExtractFormat, encodeTable } from "./formats.js";
import { type Rows, sizeOf, type Table } from "./tables.js";

/** A later run writes a whole part again for one changed thread, so parts are small. One thread is never split. */
const PART_LIMITS = { bytes: 8 << 20, threads: 2000 };

export interface RowCounts {
  threads: number;
  messages: number;
  toolCalls: number;
  /** The threads whose `complete` is false. */
  incomplete: number;
}

export class PartBuilder {
  private readonly threads: Rows[] = [];
  private bytes = 0;

  add(rows: Rows): void {
    this.threads.push(rows);
    this.bytes += sizeOf(rows);
  }

  /** 0 when it is empty, and 1 or more when it is full. */
  get fill(): number {
    return Math.max(this.bytes / PART_LIMITS.bytes, this.threads.length / PART_LIMITS.threads);
  }

  encode(format: ExtractFormat, table: Table): Buffer {
    return encodeTable(
      format,
      table,
      this.threads.flatMap((rows): Rows[Table][number][] => rows[table]),
    );
  }

  counts(): RowCounts {
    return addCounts(
      this.threads.map(({ threads, messages, tool_calls }) => ({
        threads: threads.length,
        messages: messages.length,
        toolCalls: tool_calls.length,
        incomplete: threads.filter(({ complete }) => !complete).length,
      })),
    );
  }
}

export function addCounts(counts: RowCounts[]): RowCounts {
  const sum = (name: keyof RowCounts): number => counts.reduce((total, each) => total + each[name], 0);
  return {
    threads: sum("threads"),
    messages: sum("messages"),
    toolCalls: sum("toolCalls"),
    incomplete: sum("incomplete"),
  };
}

/** Other programs name their files `part-…` too. The start of the extract's id tells its own from theirs. */
export function partName(extractId: string, number: number): string {
  return `part-${String(number).padStart(6, "0")}-${extractId.slice(0, 8)}`;
}

export function tableFile({ id, format }: { id: string; format: ExtractFormat }, table: Table, part: number): string {
  return `${table}/${partName(id, part)}.${format}`;
}
