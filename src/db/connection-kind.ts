import { TLSSocket } from "node:tls";
import pg from "pg";
import { driverUrl } from "./tls.js";

export interface ConnectionKind {
  tls: "off" | "unverified" | "verified";
  /** `session` also stands for any proxy that keeps a client on one server connection. */
  pooler: "none" | "session" | "transaction";
}

const ROUNDS = 4;

/** Finds out by trying, with two connections of its own. It leaves no state on a pooler's server connections. */
export async function connectionKind(url: string, timeout: number): Promise<ConnectionKind> {
  const config = { application_name: "coldthread", connectionTimeoutMillis: timeout, query_timeout: timeout };
  const open = (): pg.Client => new pg.Client({ connectionString: driverUrl(url), ...config }).on("error", () => {});
  const [one, other] = [open(), open()];
  try {
    await Promise.all([one.connect(), other.connect()]);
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
    await Promise.allSettled([one.end(), other.end()]);
  }
}

async function backendOf(client: pg.Client): Promise<number> {
  return (await client.query("select pg_backend_pid() as pid")).rows[0].pid;
}
