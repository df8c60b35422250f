/** One row of binary `COPY`, exactly as Postgres sent it: the field count, then each field. */
export interface CopyRow {
  /** More than one where the row arrived in several chunks. */
  pieces: Buffer[];
  bytes: number;
  /** Set where this is only a part of a row: how many of its bytes are in the parts that follow. */
  rest?: number;
}
