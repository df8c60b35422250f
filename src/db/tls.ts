import { existsSync } from "node:fs";
import { isIP } from "node:net";
import { homedir } from "node:os";
import { join } from "node:path";
import { type ConnectionOptions, checkServerIdentity, type SecureVersion } from "node:tls";
import { type Parameters, readNamedFile } from "./parameters.js";

/** Whether each attempt at one host uses TLS, in the order that libpq makes them. */
export function tlsAttempts(parameters: Parameters): boolean[] {
  const mode = modeOf(parameters);
  if (mode === "disable") return [false];
  if (mode === "allow") return [false, true];
  return mode === "prefer" ? [true, false] : [true];
}

/** Reads the files anew for each connection, so that a renewed certificate is used. */
export function tlsOptions(parameters: Parameters, host: string): ConnectionOptions {
  const { sslrootcert, sslcrl, sslcert, sslkey } = parameters;
  const mode = modeOf(parameters);
  const ca = sslrootcert === "system" ? undefined : read(sslrootcert, "root.crt");
  const cert = read(sslcert, "postgresql.crt");
  // A public authority signs for anyone, so it proves nothing unless the name is checked too.
  const checksName = mode === "verify-full" || (mode === "verify-ca" && ca === undefined);
  return {
    ca,
    cert,
    key: cert && read(sslkey, "postgresql.key"),
    passphrase: parameters.sslpassword,
    crl: read(sslcrl, "root.crl"),
    minVersion: parameters.ssl_min_protocol_version as SecureVersion | undefined,
    maxVersion: parameters.ssl_max_protocol_version as SecureVersion | undefined,
    servername: isIP(host) ? undefined : host,
    rejectUnauthorized: checksName || ca !== undefined,
    checkServerIdentity: (_, certificate) => (checksName ? checkServerIdentity(host, certificate) : undefined),
  };
}

/** libpq's default is `prefer`. Whoever names a certificate expects TLS, so then there is no falling back. */
function modeOf({ sslmode, sslrootcert, sslcert, sslnegotiation }: Parameters): string {
  if (sslrootcert === "system") return "verify-full";
  const expectsTls = sslrootcert || sslcert || sslnegotiation === "direct";
  return sslmode ?? (expectsTls ? "require" : "prefer");
}

/** A file that is named must be there. libpq's default one need not. */
function read(named: string | undefined, usual: string): string | undefined {
  const path = named ?? join(homedir(), ".postgresql", usual);
  return named || existsSync(path) ? readNamedFile(path) : undefined;
}
