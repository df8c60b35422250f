import { createHash, createHmac, pbkdf2Sync, randomBytes } from "node:crypto";
import pg from "pg";

/** The application's role, which owns LangGraph's tables. */
export const OWNER = { name: "app", password: "app-password" };
/** coldthread's role: neither superuser nor owner, as on managed Postgres. */
export const ARCHIVER = { name: "archiver", password: "archiver-password" };

const ROLES = [OWNER, ARCHIVER].map(
  ({ name, password }) =>
    `DO $$ BEGIN CREATE ROLE ${name} LOGIN PASSWORD '${quickSecret(password)}'; EXCEPTION WHEN duplicate_object THEN END $$`,
);

/** A password as Postgres stores it, hashed once where the default is 4,096 times: the tests sign in very often. */
export function quickSecret(password: string): string {
  const salt = randomBytes(16);
  const key = (name: string) =>
    createHmac("sha256", pbkdf2Sync(password, salt, 1, 32, "sha256"))
      .update(name)
      .digest();
  const stored = createHash("sha256").update(key("Client Key")).digest("base64");
  return `SCRAM-SHA-256$1:${salt.toString("base64")}$${stored}:${key("Server Key").toString("base64")}`;
}

const GRANTS = `
  ALTER SCHEMA public OWNER TO ${OWNER.name};
  REVOKE CREATE ON SCHEMA public FROM PUBLIC;
  ALTER DEFAULT PRIVILEGES FOR ROLE ${OWNER.name} GRANT USAGE ON SCHEMAS TO ${ARCHIVER.name};
  ALTER DEFAULT PRIVILEGES FOR ROLE ${OWNER.name} GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO ${ARCHIVER.name};`;

/** What a new database starts with. `content` changes whenever what `fill` writes does. */
export interface Template {
  content: string | Buffer;
  fill(owner: pg.Client): Promise<void>;
}

export const EMPTY: Template = { content: "", fill: async () => undefined };

export function databaseUrl(clusterUrl: string, database: string, role?: typeof OWNER): string {
  const login = role && { username: role.name, password: role.password };
  return Object.assign(new URL(clusterUrl), { pathname: `/${database}`, ...login }).href;
}

export async function withClient<T>(url: string, work: (client: pg.Client) => Promise<T>): Promise<T> {
  const client = new pg.Client(url);
  client.on("error", () => undefined);
  await client.connect();
  try {
    return await work(client);
  } finally {
    await client.end();
  }
}

/** Copies a template database, which the first caller in any process makes. */
export async function cloneDatabase(clusterUrl: string, name: string, template: Template): Promise<void> {
  const source = `template_${createHash("sha256").update(GRANTS).update(template.content).digest("hex").slice(0, 16)}`;
  await withClient(clusterUrl, async (admin) => {
    await admin.query("SELECT pg_advisory_lock(1)");
    const { rowCount } = await admin.query("SELECT FROM pg_database WHERE datname = $1", [source]);
    if (rowCount === 0) await makeTemplate(admin, clusterUrl, source, template);
    await admin.query("SELECT pg_advisory_unlock(1)");

    // From Postgres 15 on, a copy goes through the write-ahead log unless told otherwise, which takes twice as long.
    const { rows } = await admin.query("SHOW server_version_num");
    const strategy = rows[0].server_version_num >= 150_000 ? "STRATEGY file_copy" : "";
    await admin.query(`CREATE DATABASE ${name} TEMPLATE ${source} OWNER ${OWNER.name} ${strategy}`);
    await admin.query(`GRANT CREATE ON DATABASE ${name} TO ${ARCHIVER.name}`);
  });
}

/** The template takes its name last, so that a run killed halfway leaves none half made. */
async function makeTemplate(admin: pg.Client, clusterUrl: string, name: string, template: Template): Promise<void> {
  const draft = `${name}_draft`;
  for (const statement of ROLES) await admin.query(statement);
  await admin.query(`DROP DATABASE IF EXISTS ${draft} WITH (FORCE)`);
  await admin.query(`CREATE DATABASE ${draft} TEMPLATE template0 OWNER ${OWNER.name}`);
  await withClient(databaseUrl(clusterUrl, draft), (client) => client.query(GRANTS));
  await withClient(databaseUrl(clusterUrl, draft, OWNER), template.fill);
  await admin.query(`ALTER DATABASE ${draft} ALLOW_CONNECTIONS false`);
  await admin.query(`ALTER DATABASE ${draft} RENAME TO ${name}`);
}
