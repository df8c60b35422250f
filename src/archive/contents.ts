import { createHash } from "node:crypto";
import { type PerTable, perTable, TABLE_NAMES, type TableName, type TableShape } from "../checkpoints/tables.js";
import { COPY_HEADER, COPY_TRAILER, CopyScanner, type RowRule } from "../db/copy-format.js";
import type { Fault } from "./faults.js";
import { type ArchiveHeader, HEADER_NAME } from "./header.js";
import { MAX_MEMBER_BYTES, MAX_MEMBERS, MAX_ROW_BYTES } from "./limits.js";

export const MANIFEST_NAME = "manifest.json";
/** What a `COPY` file takes beside its rows. */
export const FRAMING_BYTES: number = COPY_HEADER.length + COPY_TRAILER.length;

const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

interface Member {
  name: string;
  rows: number;
  sha256: string;
}

export interface Manifest {
  members: (Member | Omit<Member, "rows">)[];
  contentDigest: string;
}

/** Takes one member's bytes, in order. */
export interface MemberCheck {
  add(chunk: Buffer): void;
  finish(): void;
}

/** Checks and tallies the members as they pass. The writer and the reader share it, so they refuse the same things. */
export class Contents {
  readonly rows: PerTable<number> = perTable(() => 0);
  sourceBytes = 0;
  private readonly members: PerTable<Member[]> = perTable(() => []);
  private memberCount = 0;

  constructor(
    private readonly header: ArchiveHeader,
    private readonly headerBytes: Buffer,
    private readonly fault: Fault,
  ) {}

  /** Whether the header declares rows that have not come yet. */
  awaits(table: TableName): boolean {
    return this.rows[table] < this.header.rows[table];
  }

  nextName(table: TableName): string {
    return `${table}/${String(this.members[table].length + 1).padStart(6, "0")}.copy`;
  }

  open(table: TableName, size: number): MemberCheck {
    const name = this.nextName(table);
    const fault: Fault = (why) => this.fault(`${name} ${why}`);
    if (++this.memberCount > MAX_MEMBERS) throw this.fault(`there are more than ${MAX_MEMBERS} members`);
    if (size > MAX_ROW_BYTES + FRAMING_BYTES) throw fault("is larger than any row can be");
    const scanner = new CopyScanner(fault, ruleFor(this.header.tables[table], this.header.threadId));
    const hash = createHash("sha256");
    const declared = this.header.rows[table] - this.rows[table];
    return {
      add: (chunk) => {
        scanner.scan(chunk);
        if (scanner.rows > declared) throw fault(`has more rows than ${HEADER_NAME} declares`);
        if (scanner.rows > 1 && size > MAX_MEMBER_BYTES) throw fault("is too large for a member of several rows");
        hash.update(chunk);
      },
      finish: () => {
        scanner.finish();
        if (scanner.rows === 0) throw fault("has no rows");
        this.members[table].push({ name, rows: scanner.rows, sha256: hash.digest("hex") });
        this.rows[table] += scanner.rows;
        this.sourceBytes += size - FRAMING_BYTES;
      },
    };
  }

  manifest(): Manifest {
    const short = TABLE_NAMES.find((table) => this.awaits(table));
    if (short) throw this.fault(`${short} has fewer rows than ${HEADER_NAME} declares`);
    const header = { name: HEADER_NAME, sha256: sha256(this.headerBytes) };
    return { members: [header, ...TABLE_NAMES.flatMap((table) => this.members[table])], contentDigest: this.digest() };
  }

  private digest(): string {
    let text = "";
    for (const table of TABLE_NAMES) {
      const { columns } = this.header.tables[table];
      text += `${table}\0${columns.length}\0${this.members[table].length}\0`;
      for (const { name, type } of columns) text += `${name}\0${type}\0`;
      for (const member of this.members[table]) text += `${member.sha256}\0`;
    }
    return sha256(text);
  }
}

function ruleFor({ columns }: TableShape, threadId: string): RowRule {
  const keyIndex = columns.findIndex((column) => column.name === "thread_id");
  const rule = { fields: columns.length, keyIndex };
  if (columns[keyIndex]?.type !== "uuid") return { ...rule, key: Buffer.from(threadId) };
  return { ...rule, key: UUID.test(threadId) ? Buffer.from(threadId.replaceAll("-", ""), "hex") : null };
}

function sha256(data: Buffer | string): string {
  return createHash("sha256").update(data).digest("hex");
}
