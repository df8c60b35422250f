import { DamagedError } from "../base/errors.js";
import type { CopyRow } from "../db/copy.js";
import { fieldsOf } from "../db/copy.js";
import type { TableName, TableShape } from "./layout.js";

const JSONB_VERSION = 1;
const INTEGER_TYPES = new Set(["smallint", "integer", "bigint"]);

/** A row of binary `COPY`, read by column name. A column that the table lacks reads as NULL. */
export class RowFields {
  readonly #fields: (Buffer | null)[];

  constructor(
    table: TableName,
    private readonly shape: TableShape,
    row: CopyRow,
  ) {
    this.#fields = fieldsOf(row);
    if (this.#fields.length !== shape.columns.length) {
      throw new DamagedError(
        `A row of ${table} has ${this.#fields.length} fields for ${shape.columns.length} columns`,
        {
          hint: "Check the archive with `coldthread verify`.",
        },
      );
    }
  }

  text(name: string): string | null {
    const [bytes, type] = this.#column(name);
    if (bytes === null) return null;
    if (type === "uuid") return bytes.toString("hex").replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
    if (!INTEGER_TYPES.has(type)) return bytes.toString();
    return String(BigInt.asIntN(bytes.length * 8, BigInt(`0x0${bytes.toString("hex")}`)));
  }

  /** Of a `jsonb` column, the JSON text. */
  bytes(name: string): Buffer | null {
    const [bytes, type] = this.#column(name);
    return type === "jsonb" && bytes?.[0] === JSONB_VERSION ? bytes.subarray(1) : bytes;
  }

  #column(name: string): [Buffer | null, string] {
    const index = this.shape.columns.findIndex((column) => column.name === name);
    return [this.#fields[index] ?? null, this.shape.columns[index]?.type ?? ""];
  }
}
