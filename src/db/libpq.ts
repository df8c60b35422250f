// Lets a program that is built on libpq reach the server just as coldthread does.

import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { rootCertificates } from "node:tls";
import { libpqSslMode } from "./connection-settings.js";
import type { Connector } from "./connector.js";

interface LibpqSession {
  /** Its `application_name`. */
  name: string;
  /** Each as `name=value`. They win over the URL's `options`. */
  settings: string[];
}

/**
 * Connects once, to learn which host answers, whether with TLS, and the password of this moment. Then gives `work` an
 * environment that says the same. Only this user can read a process's environment, but anyone its arguments.
 */
export async function withLibpqEnvironment<T>(
  connector: Connector,
  { name, settings }: LibpqSession,
  work: (env: NodeJS.ProcessEnv) => Promise<T>,
): Promise<T> {
  const { host, withTls, password } = await connector.findLogin();
  const { parameters, target } = connector;
  const { sslmode, usesNodeAuthorities } = libpqSslMode(parameters);
  const folder = await mkdtemp(join(tmpdir(), "coldthread-"));
  const saved = async (file: string, text: string): Promise<string> => {
    await writeFile(join(folder, file), text, { mode: 0o600 });
    return join(folder, file);
  };
  try {
    const authorities = withTls && usesNodeAuthorities && (await saved("root.crt", await nodeAuthorities()));
    return await work({
      ...Object.fromEntries(Object.entries(process.env).filter(([variable]) => !variable.startsWith("PG"))),
      LC_ALL: "C",
      PGCLIENTENCODING: "UTF8",
      PGHOST: host.name,
      PGHOSTADDR: host.address || undefined,
      PGPORT: String(host.port),
      PGUSER: target.user,
      PGDATABASE: target.database,
      PGPASSWORD: password,
      PGAPPNAME: name,
      PGOPTIONS: [parameters.options ?? [], settings.map((setting) => `-c ${setting}`)].flat().join(" "),
      PGCONNECT_TIMEOUT: parameters.connect_timeout ?? "15",
      PGTARGETSESSIONATTRS: parameters.target_session_attrs,
      PGCHANNELBINDING: parameters.channel_binding,
      PGGSSENCMODE: "disable",
      PGSSLMODE: withTls ? sslmode : "disable",
      PGSSLNEGOTIATION: withTls ? parameters.sslnegotiation : undefined,
      PGSSLROOTCERT: authorities || parameters.sslrootcert,
      PGSSLCRL: parameters.sslcrl,
      PGSSLCERT: parameters.sslcert,
      PGSSLKEY: parameters.sslkey,
      PGSSLMINPROTOCOLVERSION: parameters.ssl_min_protocol_version,
      PGSSLMAXPROTOCOLVERSION: parameters.ssl_max_protocol_version,
      // A key's passphrase has no variable.
      ...(parameters.sslpassword && {
        PGSERVICE: "coldthread",
        PGSERVICEFILE: await saved("service.conf", `[coldthread]\nsslpassword=${parameters.sslpassword}\n`),
      }),
    });
  } finally {
    await rm(folder, { recursive: true, force: true });
  }
}

async function nodeAuthorities(): Promise<string> {
  const extra = process.env.NODE_EXTRA_CA_CERTS;
  return [...rootCertificates, extra ? await readFile(extra, "utf8") : ""].join("\n");
}
