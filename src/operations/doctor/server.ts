import { connectionKind } from "../../db/connection-kind.js";
import type { Sql } from "../../db/sql.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { ASK_FOR_GRANTS, type Finding, failure, ok, orElse, PATIENCE, warning } from "./check.js";

/** The oldest that BullMQ accepts. */
const OLDEST_MAJOR = 13;
const NEWEST_MAJOR = 18;

export interface Server {
  /** Such as `15.4`. */
  version: string;
  role: string;
  standby: boolean;
  readOnly: boolean;
  mayCreate: boolean;
  mayUseTemp: boolean;
  seesReplicas: boolean;
}

export async function readServer(sql: Sql): Promise<Server> {
  const [server] = await sql.query<Server>(
    `select split_part(current_setting('server_version'), ' ', 1) as version, current_user as role,
      pg_is_in_recovery() as standby, current_setting('transaction_read_only')::boolean as "readOnly",
      has_database_privilege(current_database(), 'create') as "mayCreate",
      has_database_privilege(current_database(), 'temporary') as "mayUseTemp",
      exists (select from pg_roles where rolname = 'pg_read_all_stats' and pg_has_role(oid, 'usage')) as "seesReplicas"`,
  );
  if (!server) throw new Error("Postgres gave no row about itself");
  return server;
}

export function checkVersion({ version }: Pick<Server, "version">): Finding {
  const major = Number.parseInt(version, 10);
  const supported = `coldthread supports ${OLDEST_MAJOR} to ${NEWEST_MAJOR}`;
  if (major < OLDEST_MAJOR) return failure(`Postgres ${version} is too old: ${supported}`, "Upgrade Postgres.");
  if (major <= NEWEST_MAJOR) return ok(`Postgres ${version} (${supported})`);
  return warning(
    `Postgres ${version} has not been tried: ${supported}`,
    "Before deleting, run `coldthread archive --keep-rows` and `coldthread drill`.",
  );
}

export function checkPrimary({ standby, readOnly, role }: Server): Finding {
  if (standby) return failure("This server is a standby", "Point COLDTHREAD_DATABASE_URL at the primary.");
  if (!readOnly) return ok("This server accepts writes");
  return failure(`Transactions of ${quoted(role)} are read-only`, "Turn default_transaction_read_only off for it.");
}

export function checkRole({ role, mayUseTemp, seesReplicas }: Server): Finding[] {
  const findings: Finding[] = [];
  if (!mayUseTemp) {
    const message = `${quoted(role)} lacks TEMPORARY on the database, so it cannot restore into a thread that has live rows`;
    findings.push(failure(message, ASK_FOR_GRANTS));
  }
  if (!seesReplicas) {
    const message = `${quoted(role)} cannot see replica lag, so a sweep will not back off for it`;
    findings.push(warning(message, "If there are replicas, grant it pg_read_all_stats or pg_monitor."));
  }
  return orElse(findings, `${quoted(role)} may use temporary tables and can see replica lag`);
}

export async function checkRoute({ settings }: Context): Promise<Finding> {
  const { tls, pooler } = await connectionKind(settings, PATIENCE);
  const wire = { off: "without TLS", unverified: "with TLS, certificate not verified", verified: "with verified TLS" };
  const route = {
    none: "A direct connection",
    session: "Through a proxy, or a pooler in session mode",
    transaction: "Through a pooler in transaction mode",
  };
  return ok(`${route[pooler]}, ${wire[tls]}`);
}
