/** One row of binary `COPY`, exactly as Postgres sent it: the field count, then each field. */
export interface CopyRow {
  /** More than one where the row arrived in several chunks. */
  pieces: Buffer[];
  bytes: number;
}
