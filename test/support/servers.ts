import { readFileSync } from "node:fs";
import type { S3Address } from "./launch/s3-address.js";

export interface Address {
  url: string;
  port: number;
}

/** Where the test servers listen, all on 127.0.0.1. The two Postgres URLs are the superuser's. */
export interface Servers {
  postgres: Address;
  seaweedfs?: S3Address;
  minio?: S3Address;
  redis?: Address;
  pgbouncer?: Address;
  /** The browser's path. A test starts it for itself. */
  chromium?: string;
  /** Why each absent server is absent. */
  missing: Partial<Record<OptionalServer, string>>;
}

export type OptionalServer = "seaweedfs" | "minio" | "redis" | "pgbouncer" | "chromium";

let current: Servers | undefined;

/** Points the helpers at a set of servers. Vitest's setup does this; a script does it itself. */
export function useServers(addresses: Servers): void {
  current = addresses;
}

/** The set that `npm run servers` keeps running, if COLDTHREAD_TEST_SERVERS names its file. */
export function keptServers(): Servers | undefined {
  const file = process.env.COLDTHREAD_TEST_SERVERS;
  return file ? JSON.parse(readFileSync(file, "utf8")) : undefined;
}

export function servers(): Servers {
  current ??= keptServers();
  if (!current) throw new Error("No test servers: call useServers(), or set COLDTHREAD_TEST_SERVERS.");
  return current;
}

export function hasServer(name: OptionalServer | "postgres"): boolean {
  return servers()[name] !== undefined;
}

export function requireServer<Name extends OptionalServer>(name: Name): NonNullable<Servers[Name]> {
  const address = servers()[name];
  if (!address) throw new Error(`This test needs skipIf(!hasServer("${name}")). ${servers().missing[name]}`);
  return address;
}
