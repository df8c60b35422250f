/**
 * The SQL of `coldthread.thread_digest()`, for a statement that joins `coldthread.control`: the function cannot be
 * inlined, and would read the salt again for each row. The arguments are SQL expressions.
 */
export function threadDigestSql(schema: string, threadId: string): string {
  return `encode(sha256(control.salt || convert_to(${schema}, 'UTF8') || decode('00', 'hex')
    || convert_to(${threadId}, 'UTF8')), 'hex')`;
}
