import { databaseUrl } from "./cluster.js";
import type { TestDatabase } from "./postgres.js";

const READER = { name: "reader", password: "reader-password" };

/** The URL of a role that may only SELECT, in these schemas, and whose every transaction is read-only. */
export async function readOnlyUrl(db: TestDatabase, ...schemas: string[]) {
  const grants = schemas.map(
    (schema) => `GRANT USAGE ON SCHEMA ${schema} TO reader; GRANT SELECT ON ALL TABLES IN SCHEMA ${schema} TO reader;`,
  );
  await db.admin(`DO $$ BEGIN CREATE ROLE reader LOGIN PASSWORD '${READER.password}';
    EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$`);
  await db.admin(`ALTER ROLE reader IN DATABASE ${db.name} SET default_transaction_read_only = on; ${grants.join("")}`);
  return databaseUrl(db.adminUrl, db.name, READER);
}
