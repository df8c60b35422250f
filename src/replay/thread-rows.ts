import { RefusedError } from "../base/errors.js";
import { hasColumn, type TableName, type TableShape } from "../checkpoints/layout.js";
import { RowFields } from "../checkpoints/row-fields.js";
import type { CopyRow } from "../db/copy.js";
import { Decoder, isEncrypted } from "../encodings/decoder.js";
import { MAX_ENCODED_BYTES } from "../encodings/reader.js";
import { textField, type Value } from "../encodings/value.js";
import type { Generation } from "./model.js";

const MIB = 1024 * 1024;
const MAX_THREAD_BYTES = 256 * MIB;
const ROW_OVERHEAD_BYTES = 400;
const NO_BYTES = Buffer.alloc(0);

/** Decoded on arrival, unless that takes a key. */
export type StoredValue = { value: Value } | { type: string; sealed: Buffer };

export interface CheckpointRow {
  namespace: string;
  id: string;
  parentId: string | null;
  generation: Generation;
  body: Value;
  metadata: Value;
  /** In the shallow layout blobs have no version, so each generation's are filed under this one. */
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

/** Rows by their `keyOf`. */
export interface RowsByTable {
  checkpoints: Map<string, CheckpointRow>;
  blobs: Map<string, BlobRow>;
  writes: Map<string, WriteRow>;
}

export interface GenerationRows extends RowsByTable {
  /** Undefined where nobody said. */
  parent?: number | null;
}

/** Postgres text holds no NUL. */
export function rowKey(...parts: (string | number)[]): string {
  return parts.join("\0");
}

/** Collects one thread's rows, oldest generation first. It keeps what they say, each recurring part once. */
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

  /** The row's memory is not kept. */
  add(generation: Generation, table: TableName, shape: TableShape, row: CopyRow): void {
    const fields = new RowFields(table, shape, row);
    const rows = this.#rowsOf(generation);
    const text = (name: string): string => this.#counted(fields.text(name) ?? "");
    const namespace = text("checkpoint_ns");
    const shallowVersion = `generation ${generation}`;

    if (table === "checkpoints") {
      const checkpoint = this.#json(fields.bytes("checkpoint"));
      const shallow = !hasColumn(shape, "checkpoint_id");
      const id = shallow ? (textField(checkpoint, "id") ?? "") : text("checkpoint_id");
      rows.checkpoints.set(rowKey(namespace, id), {
        namespace,
        id,
        parentId: text("parent_checkpoint_id") || null,
        generation,
        body: checkpoint,
        metadata: this.#json(fields.bytes("metadata")),
        shallowVersion: shallow ? shallowVersion : null,
      });
    } else if (table === "checkpoint_blobs") {
      const channel = text("channel");
      const version = hasColumn(shape, "version") ? text("version") : shallowVersion;
      const stored = fields.text("type") === "empty" ? null : this.#stored(fields);
      rows.blobs.set(rowKey(namespace, channel, version), { namespace, channel, stored });
    } else {
      const [checkpointId, taskId, index] = [text("checkpoint_id"), text("task_id"), Number(text("idx"))];
      rows.writes.set(rowKey(namespace, checkpointId, taskId, index), {
        namespace,
        checkpointId,
        taskId,
        index,
        path: hasColumn(shape, "task_path") ? text("task_path") : null,
        channel: text("channel"),
        stored: this.#stored(fields),
      });
    }
    this.#rowBytes += ROW_OVERHEAD_BYTES;
    this.#checkSize(this.#rowBytes + this.#decoder.weight);
  }

  /** Returns a function that gives stored values, decrypting each at most once. */
  valueDecoder(aesKey: string | undefined): (stored: StoredValue) => Value {
    const decoder = new Decoder();
    const opened = new Map<StoredValue, Value>();
    return (stored) => {
      if ("value" in stored) return stored.value;
      if (!opened.has(stored)) opened.set(stored, decoder.decode(stored.type, stored.sealed, aesKey));
      this.#checkSize(decoder.weight);
      return opened.get(stored) ?? null;
    };
  }

  #rowsOf(generation: Generation): GenerationRows {
    const rows = this.generations.get(generation) ?? { checkpoints: new Map(), blobs: new Map(), writes: new Map() };
    this.generations.set(generation, rows);
    return rows;
  }

  #json(bytes: Buffer | null): Value {
    return bytes && this.#decoder.decode("json", bytes);
  }

  #stored(fields: RowFields): StoredValue {
    const [type, bytes] = [fields.text("type") ?? "", fields.bytes("blob") ?? NO_BYTES];
    if (!isEncrypted(type) || bytes.length > MAX_ENCODED_BYTES) return { value: this.#decoder.decode(type, bytes) };
    this.#rowBytes += bytes.length;
    return { type: this.#counted(type), sealed: Buffer.from(bytes) };
  }

  /** Once in the row, once in its key. */
  #counted(text: string): string {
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
