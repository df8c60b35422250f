import { TLSSocket } from "node:tls";
import type pg from "pg";
import { Connector, type DatabaseSettings } from "./connector.js";

export interface ConnectionKind {
  tls: "off" | "unverified" | "verified";
  /** `session` also stands for any proxy that keeps a client on one server connection. */
  pooler: "none" | "session" | "transaction";
}

const ROUNDS = 4;

/** Finds out by trying, with two connections of its own. It leaves no state on a pooler's server connections. */
export async function connectionKind(settings: DatabaseSettings, timeout: number): Promise<ConnectionKind> {
  const connector = new Connector(settings, { name: "coldthread", timeout, queryTimeout: timeout });
  const opening = [connector.connect(), connector.connect()] as const;
  try {
    const [one, other] = await Promise.all(opening);
    const { stream } = one.connection;
    const tls = stream instanceof TLSSocket ? (stream.authorized ? "verified" : "unverified") : "off";
    const first = await backendOf(one);
    // A pooler makes up the process id that it tells its clients.
    if (first === Reflect.get(one, "processID")) return { tls, pooler: "none" };
    for (let round = 0; round < ROUNDS; round++) {
      if ((await backendOf(other)) === first || (await backendOf(one)) !== first) return { tls, pooler: "transaction" };
    }
    return { tls, pooler: "session" };
  } finally {
    await Promise.allSettled(opening.map(async (client) => (await client).end()));
  }
}

async function backendOf(client: pg.Client): Promise<number> {
  return (await client.query("select pg_backend_pid() as pid")).rows[0].pid;
}
