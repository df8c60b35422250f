// An archive's `header.json`, its checks, and the format's limits.

import { isUtf8 } from "node:buffer";
import { z } from "zod";
import { RefusedError } from "../base/errors.js";
import type { LabelsAndOwners } from "../checkpoints/labels.js";
import { type PerTable, perTable, type TableShape } from "../checkpoints/layout.js";
import { THREAD_STATES, type ThreadState } from "../settings/settings.js";
import type { MakeError } from "./bytes.js";

export const FORMAT_VERSION = 1;
export const HEADER_NAME = "header.json";

/** The format's limits, which docs/format.md states. The writer and the reader hold to the same ones. */
export const MAX_HEADER_BYTES: number = 4 * 2 ** 20;
/** Of a `COPY` member with more than one row. It decides where members end, and so the content digest. */
export const MAX_MEMBER_BYTES: number = 4 * 2 ** 20;
/** Postgres cannot send a larger row. */
export const MAX_ROW_BYTES: number = 2 ** 30;
export const MAX_MEMBERS = 100_000;
export const MAX_MANIFEST_BYTES_PER_MEMBER = 512;
export const MAX_WINDOW_LOG = 23;

/**
 * `whole`: the rows were to be deleted. `copy`: they were to stay. `trim`: the newest were to stay.
 * `another`: as `whole`, of a conversation that only shares its id with the earlier generations.
 */
export type ArchiveKind = "whole" | "copy" | "trim" | "another";

/** `header.json`. Times are ISO 8601 in UTC. */
export interface ArchiveHeader {
  format: "coldthread";
  version: typeof FORMAT_VERSION;
  threadId: string;
  schema: string;
  generation: number;
  /** The generation whose conversation this one continues. */
  parent: number | null;
  /** The parent holds rows of the conversation that this archive lacks, as after a trim. */
  needsParent: boolean;
  kind: ArchiveKind;
  state: ThreadState;
  headCheckpointId: string | null;
  firstActivity: string | null;
  lastActivity: string | null;
  archivedAt: string;
  retainUntil: string;
  /** The newest value of each key of `index`. Null for one that the thread does not have. */
  metadata: Record<string, string | null>;
  /** Of this generation and those that it continues. Archives of the first release have neither. */
  labels?: LabelsAndOwners["labels"] | undefined;
  owners?: LabelsAndOwners["owners"] | undefined;
  /** How many rows follow. */
  rows: PerTable<number>;
  tables: PerTable<TableShape>;
  /** The rows of `checkpoint_migrations`; null where there was no such table, or no right to read it. */
  migrations: number[] | null;
}

/** What was really written or read. An intact archive gives its reader the summary that it gave its writer. */
export interface ArchiveSummary {
  storedBytes: number;
  /** Of the stored object, in hex. */
  sha256: string;
  /** Of the `COPY` rows. */
  sourceBytes: number;
  rows: PerTable<number>;
  /** The same for the same columns and rows, whatever else the header says. */
  contentDigest: string;
}

const UTC_TIME = /^(\d{4}|[+-]\d{6})-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?Z$/;
const MAX_COLUMNS = 1600;

let cachedHeaderSchema: z.ZodType<ArchiveHeader> | undefined;

/** Fields that this version does not know are dropped. */
export function parseHeader(bytes: Buffer, makeError: MakeError): ArchiveHeader {
  const json = parseJson(bytes);
  if (json === undefined) throw makeError(`${HEADER_NAME} is not JSON`);
  const { format, version } = (json ?? {}) as Record<string, unknown>;
  if (format === "coldthread" && Number.isSafeInteger(version) && Number(version) > FORMAT_VERSION) {
    throw new RefusedError(`The archive has format version ${version}, and this coldthread reads ${FORMAT_VERSION}`, {
      hint: "Upgrade coldthread.",
    });
  }
  cachedHeaderSchema ??= headerSchema();
  const result = cachedHeaderSchema.safeParse(json);
  if (result.success) return result.data;
  // A path holds only the schema's own keys, and positions.
  throw makeError(`${HEADER_NAME} has no valid ${result.error.issues[0]?.path.join(".") || "object"}`);
}

function headerSchema(): z.ZodType<ArchiveHeader> {
  const text = z.string().refine(isText);
  const name = text.min(1).max(63);
  const time = z.string().refine((value) => UTC_TIME.test(value) && !Number.isNaN(Date.parse(value)));
  const column = z.object({
    name,
    type: z.string().refine(isTypeName),
    notNull: z.boolean(),
    default: z.string().refine(isOneExpression).nullable(),
  });
  const shape = z.object({
    columns: listSchema(column, MAX_COLUMNS).refine(areValidColumns),
    // Keys and indexes may name generated columns, which `columns` leaves out.
    primaryKey: listSchema(name, 32),
    indexes: listSchema(z.object({ name, columns: listSchema(name, 32) }), 1000),
  });
  return z
    .object({
      format: z.literal("coldthread"),
      version: z.literal(FORMAT_VERSION),
      threadId: text,
      schema: name,
      generation: z.int32().min(1),
      parent: z.int32().min(1).nullable(),
      needsParent: z.boolean(),
      kind: z.enum(["whole", "copy", "trim", "another"]),
      state: z.enum(THREAD_STATES),
      headCheckpointId: text.nullable(),
      firstActivity: time.nullable(),
      lastActivity: time.nullable(),
      archivedAt: time,
      retainUntil: time,
      metadata: textRecord,
      ...labelsAndOwnersSchema.partial().shape,
      rows: z.object(perTable(() => z.int().min(0))),
      tables: skipIfUnchanged(z.object(perTable(() => shape))),
      migrations: listSchema(z.int32(), 10_000).nullable(),
    })
    .refine((header) => (header.parent ?? 0) < header.generation, { path: ["parent"] });
}

function isText(value: unknown): value is string {
  return typeof value === "string" && !value.includes("\0");
}

/** zod's own record drops a key named `__proto__`. */
function recordSchema<Item>(isItem: (item: unknown) => boolean): z.ZodType<Record<string, Item>> {
  return z.custom<Record<string, Item>>((value) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) return false;
    return Object.entries(value).every(([key, item]) => isText(key) && isItem(item));
  });
}

const textRecord = recordSchema<string | null>((item) => item === null || isText(item));

export const labelsAndOwnersSchema: z.ZodObject<{
  labels: z.ZodType<LabelsAndOwners["labels"]>;
  owners: z.ZodType<LabelsAndOwners["owners"]>;
}> = z.object({
  labels: recordSchema<string[]>((item) => Array.isArray(item) && item.every(isText)),
  owners: textRecord,
});

/** Checks the length first, so that a huge list costs nothing. */
function listSchema<Item>(item: z.ZodType<Item>, maxLength: number): z.ZodType<Item[]> {
  return z.custom<unknown>((value) => Array.isArray(value) && value.length <= maxLength).pipe(z.array(item));
}

/**
 * Skips the check for the same input as last time. Most of a header is its tables, and those are the same in archive
 * after archive.
 */
function skipIfUnchanged<T>(schema: z.ZodType<T>): z.ZodType<T> {
  let last: { text: string | undefined; output: T } | undefined;
  return z.unknown().transform((input, context) => {
    const text = jsonText(input);
    if (text !== undefined && text === last?.text) return last.output;
    const result = schema.safeParse(input);
    if (result.success) last = { text, output: result.data };
    else context.issues.push({ code: "custom", input, path: result.error.issues[0]?.path });
    return result.data ?? z.NEVER;
  });
}

function areValidColumns(columns: TableShape["columns"]): boolean {
  const names = new Set(columns.map((column) => column.name));
  return names.size === columns.length && names.has("thread_id");
}

/** Undefined for anything but JSON in UTF-8. The parser's own error would quote the text. */
export function parseJson(bytes: Buffer): unknown {
  try {
    return isUtf8(bytes) ? JSON.parse(bytes.toString()) : undefined;
  } catch (error) {
    if (error instanceof SyntaxError) return undefined;
    throw error;
  }
}

/** Undefined for a value that is nested too deeply to write. */
function jsonText(value: unknown): string | undefined {
  try {
    return JSON.stringify(value);
  } catch (error) {
    if (error instanceof RangeError) return undefined;
    throw error;
  }
}

const NAME = /(?:[a-z_][a-z0-9_]*|"(?:[^"\0]|"")+")/.source;
const MODIFIER = /(?:-?[\w.]+|'[\w. ]*')/.source;
const MODIFIERS = `(?:\\(${MODIFIER}(?:, ?${MODIFIER})*\\))?`;
const UNIT = "(?:year|month|day|hour|minute|second)";
const TYPES = [
  `(?:${NAME}\\.)?${NAME}${MODIFIERS}`,
  "double precision",
  `(?:character|bit) varying${MODIFIERS}`,
  `time(?:stamp)?${MODIFIERS} with(?:out)? time zone`,
  `interval ${UNIT}(?: to ${UNIT})?${MODIFIERS}`,
];
const TYPE = new RegExp(`^(?:${TYPES.join("|")})(?:\\[\\])?$`);
const MAX_TYPE_LENGTH = 1024;

/** Whether `format_type` could have printed this, so that it is a type and nothing more in a statement. */
function isTypeName(text: string): boolean {
  return text.length <= MAX_TYPE_LENGTH && TYPE.test(text);
}

/**
 * Whether this stays inside parentheses put around it, as all that `pg_get_expr` prints does.
 * It may still call any function.
 */
function isOneExpression(text: string): boolean {
  if (text.includes("\0")) return false;
  const bare = text.replace(/'[^']*'|"[^"]*"/g, (quoted) => (quoted.startsWith("'") ? "\0" : "_"));
  // An open quote, a second statement, a comment, or a kind of quoting that would end elsewhere.
  if (/['";$\\]|--|\/\*|e\0/i.test(bare) || bare.trim() === "") return false;
  let depth = 0;
  for (const character of bare) {
    if (character === "(" || character === "[") depth++;
    if (character === ")" || character === "]") depth--;
    if (depth < 0 || (depth === 0 && character === ",")) return false;
  }
  return depth === 0;
}
