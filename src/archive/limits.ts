/** The format's limits, which docs/format.md states. The writer and the reader hold to the same ones. */
export const MAX_HEADER_BYTES: number = 4 * 2 ** 20;
/** Of a `COPY` member with more than one row. It decides where members end, and so the content digest. */
export const MAX_MEMBER_BYTES: number = 4 * 2 ** 20;
/** Postgres cannot send a larger one. */
export const MAX_ROW_BYTES: number = 2 ** 30;
export const MAX_MEMBERS = 100_000;
export const MAX_MANIFEST_BYTES_PER_MEMBER = 512;
export const MAX_WINDOW_LOG = 23;
