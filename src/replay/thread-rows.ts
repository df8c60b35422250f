// Collects a thread's rows in memory, decoded and within a limit of size.

import { RefusedError } from "../base/errors.js";
import { hasColumn, type TableName, type TableShape } from "../checkpoints/layout.js";
import { RowFields } from "../checkpoints/row-fields.js";
import type { CopyRow } from "../db/copy.js";
import { maskCredentials, maskIfMetadata } from "../encodings/credentials.js";
import { Decoder, isEncrypted } from "../encodings/decoder.js";
import { MAX_ENCODED_BYTES } from "../encodings/reader.js";
import { textField, type Value } from "../encodings/value.js";
import type { Generation } from "./model.js";

const MIB = 1024 * 1024;
const MAX_THREAD_BYTES = 256 * MIB;
const ROW_OVERHEAD_BYTES = 400;
const NO_BYTES = Buffer.alloc(0);

/** A row's value. It is decoded on arrival unless it is encrypted, since the key is given later. */
export type StoredValue = { value: Value } | { type: string; ciphertext: Buffer; channel: string };

export interface CheckpointRow {
  namespace: string;
  id: string;
  parentId: string | null;
  generation: Generation;
  /** The `checkpoint` column. */
  body: Value;
  metadata: Value;
  /** Set only in the shallow layout, whose blobs have no version: each generation's blobs are kept under this one. */
  shallowVersion: string | null;
}

export interface BlobRow {
  namespace: string;
  channel: string;
  /** Null where the channel was empty. */
  stored: StoredValue | null;
}

export interface WriteRow {
  namespace: string;
  checkpointId: string;
  taskId: string;
  index: number;
  /** Null where the table has no `task_path`. */
  path: string | null;
  channel: string;
  stored: StoredValue;
}

/** Each table's rows, by their `rowKey`. */
export interface RowsByTable {
  checkpoints: Map<string, CheckpointRow>;
  blobs: Map<string, BlobRow>;
  writes: Map<string, WriteRow>;
}

export interface GenerationRows extends RowsByTable {
  /** The generation that this one continues. Undefined until `setParent` is called. */
  parent?: number | null;
}

/** Joins a row's primary key with NUL, which Postgres text cannot contain. */
export function rowKey(...parts: (string | number)[]): string {
  return parts.join("\0");
}

/** One thread's rows, oldest generation first. A value that recurs in many rows is kept in memory once. */
export class ThreadRows {
  readonly generations = new Map<Generation, GenerationRows>();
  readonly #decoder = new Decoder();
  readonly #maxBytes: number;
  #rowBytes = 0;

  constructor({ maxBytes = MAX_THREAD_BYTES }: { maxBytes?: number } = {}) {
    this.#maxBytes = maxBytes;
  }

  /**
   * Says which generation this one continues, as `ArchiveHeader.parent` does: null for another conversation. Without
   * it, a generation continues the conversation whose checkpoints its rows refer to.
   */
  setParent(generation: Generation, parent: number | null): void {
    this.#rowsOf(generation).parent = parent;
  }

  /** Keeps no reference to the row's buffer, so the caller may reuse it. */
  add(generation: Generation, table: TableName, shape: TableShape, row: CopyRow): void {
    const fields = new RowFields(table, shape, row);
    const rows = this.#rowsOf(generation);
    const text = (name: string): string => this.#countText(fields.text(name) ?? "");
    const namespace = text("checkpoint_ns");
    const shallowVersion = `generation ${generation}`;

    if (table === "checkpoints") {
      const body = this.#decodeJson(fields.bytes("checkpoint"));
      const shallow = !hasColumn(shape, "checkpoint_id");
      const id = shallow ? (textField(body, "id") ?? "") : text("checkpoint_id");
      rows.checkpoints.set(rowKey(namespace, id), {
        namespace,
        id,
        parentId: text("parent_checkpoint_id") || null,
        generation,
        body,
        metadata: maskCredentials(this.#decodeJson(fields.bytes("metadata"))),
        shallowVersion: shallow ? shallowVersion : null,
      });
    } else if (table === "checkpoint_blobs") {
      const channel = text("channel");
      const version = hasColumn(shape, "version") ? text("version") : shallowVersion;
      const stored = fields.text("type") === "empty" ? null : this.#readValue(fields, channel);
      rows.blobs.set(rowKey(namespace, channel, version), { namespace, channel, stored });
    } else {
      const [checkpointId, taskId, index] = [text("checkpoint_id"), text("task_id"), Number(text("idx"))];
      const channel = text("channel");
      rows.writes.set(rowKey(namespace, checkpointId, taskId, index), {
        namespace,
        checkpointId,
        taskId,
        index,
        path: hasColumn(shape, "task_path") ? text("task_path") : null,
        channel,
        stored: this.#readValue(fields, channel),
      });
    }
    this.#rowBytes += ROW_OVERHEAD_BYTES;
    this.#checkSize(this.#rowBytes + this.#decoder.weight);
  }

  /** Returns a function that gives the value of a `StoredValue`, decrypting each at most once. */
  valueDecoder(aesKey: string | undefined): (stored: StoredValue) => Value {
    const decoder = new Decoder();
    const decrypted = new Map<StoredValue, Value>();
    return (stored) => {
      if ("value" in stored) return stored.value;
      if (!decrypted.has(stored))
        decrypted.set(stored, maskIfMetadata(stored.channel, decoder.decode(stored.type, stored.ciphertext, aesKey)));
      this.#checkSize(decoder.weight);
      return decrypted.get(stored) ?? null;
    };
  }

  #rowsOf(generation: Generation): GenerationRows {
    const rows = this.generations.get(generation) ?? { checkpoints: new Map(), blobs: new Map(), writes: new Map() };
    this.generations.set(generation, rows);
    return rows;
  }

  #decodeJson(bytes: Buffer | null): Value {
    return bytes && this.#decoder.decode("json", bytes);
  }

  #readValue(fields: RowFields, channel: string): StoredValue {
    const [type, bytes] = [fields.text("type") ?? "", fields.bytes("blob") ?? NO_BYTES];
    if (!isEncrypted(type) || bytes.length > MAX_ENCODED_BYTES)
      return { value: maskIfMetadata(channel, this.#decoder.decode(type, bytes)) };
    this.#rowBytes += bytes.length;
    return { type: this.#countText(type), ciphertext: Buffer.from(bytes), channel };
  }

  /** Counts the text towards the limit twice: once in the row, and once in the row's key. */
  #countText(text: string): string {
    this.#rowBytes += 2 * text.length;
    return text;
  }

  #checkSize(bytes: number): void {
    if (bytes > this.#maxBytes)
      throw tooLargeToReplay(`holds more than ${Math.ceil(this.#maxBytes / MIB)} MiB of distinct content`);
  }
}

export function tooLargeToReplay(why: string): RefusedError {
  return new RefusedError(`This thread is too large to replay: it ${why}`, {
    hint: "An operator can restore it into another schema, and read it with SQL or with LangGraph.",
    cliHint: "Restore it with `coldthread restore --to-schema`, and read it with SQL or with LangGraph.",
  });
}
