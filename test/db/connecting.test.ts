import { appendFileSync, copyFileSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import fc from "fast-check";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { toProblem } from "../../src/base/errors.js";
import { run } from "../../src/cli/demo/processes.js";
import { freePort } from "../../src/cli/demo/throwaway-server.js";
import { readParameters } from "../../src/db/connection-settings.js";
import { onCleanup } from "../support/cleanup.js";
import { withClient } from "../support/cluster.js";
import { testContext } from "../support/coldthread.js";
import { type PostgresServer, startPostgres } from "../support/launch/postgres.js";
import { postgresTool } from "../support/postgres-tools.js";
import { servers } from "../support/servers.js";
import { temporaryFolder } from "../support/stores.js";

const ODD_PASSWORD = "a?b#c+d:e%20f";
const HBA = `
  host all postgres 127.0.0.1/32 scram-sha-256
  host all either,odd 127.0.0.1/32 scram-sha-256
  hostssl all tls_only 127.0.0.1/32 scram-sha-256
  hostnossl all clear_only 127.0.0.1/32 scram-sha-256
  hostssl all unhashed 127.0.0.1/32 password
  hostssl all trusted 127.0.0.1/32 trust
  hostssl all localhost 127.0.0.1/32 cert`;
const HOW = "select case when ssl then 'tls' else 'clear' end as how from pg_stat_ssl where pid = pg_backend_pid()";

let server: PostgresServer;
let words: Record<string, string>;

beforeAll(async () => {
  server = await startPostgres({ tls: true, settings: { ssl_ca_file: "server.crt" } });
  onCleanup(() => server.destroy());
  const [data, folder] = [dirname(server.certificateFile as string), temporaryFolder()];
  await withClient(server.url, async (admin) => {
    for (const role of ["either", "tls_only", "clear_only", "unhashed", "trusted", "localhost"]) {
      await admin.query(`create role ${role} login password 'pw'`);
    }
    await admin.query(`create role odd login password '${decodeURIComponent(ODD_PASSWORD)}'`);
  });
  writeFileSync(join(data, "pg_hba.conf"), HBA);
  await server.restart();

  writeFileSync(join(folder, "key"), readFileSync(join(data, "server.key")), { mode: 0o600 });
  const other = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "other.key", "-subj", "/CN=other"];
  await run("openssl", [...other, "-out", "other.crt"], { cwd: folder });
  mkdirSync(join(folder, ".postgresql"));
  copyFileSync(join(folder, "other.crt"), join(folder, ".postgresql/root.crt"));
  const service = `[other]\nport=1\n\n[app]\n# A comment\nhost=127.0.0.1\nport=${server.port}\nsslmode=disable\n`;
  writeFileSync(join(folder, "services"), service);
  writeFileSync(join(folder, "pgpass"), "#*:*:*:*:no\n*:1:*:*:no\n*:*:*:either:pw\n", { mode: 0o600 });
  appendFileSync(join(folder, "pgpass"), "127.0.0.1:*:postgres:odd:a?b#c+d\\:e f\n");
  const plain = new URL(servers().postgres.url);
  words = {
    HERE: `127.0.0.1:${server.port}`,
    PORT: String(server.port),
    DOWN: `127.0.0.1:${await freePort()}`,
    NO_TLS: `postgres:${plain.password}@${plain.host}`,
    ROOT: server.certificateFile as string,
    FOLDER: folder,
  };
});

const filled = (text: string) => text.replace(/\b(HERE|PORT|DOWN|NO_TLS|ROOT|FOLDER)\b/g, (word) => words[word] ?? "");

function prepare(url: string, env: Record<string, string>) {
  for (const [name, value] of Object.entries({ HOME: temporaryFolder(), ...env })) vi.stubEnv(name, filled(value));
  return `postgres://${filled(url)}`;
}

async function connect(url: string) {
  try {
    return (await testContext({ url }).db.query<{ how: string }>(HOW))[0]?.how;
  } catch (error) {
    const { exitCode, message } = toProblem(error);
    return `${exitCode}: ${message}`;
  }
}

async function psql(url: string) {
  return run(await postgresTool("psql"), ["-XAtw", "-c", HOW, url]).then(
    (output) => output.trim(),
    () => "refused",
  );
}

describe("a URL does what it does in psql", () => {
  test.for<[string, Record<string, string>, string | RegExp]>([
    ["tls_only:pw@HERE/postgres", {}, "tls"],
    ["either:pw@HERE/postgres", {}, "tls"],
    ["clear_only:pw@HERE/postgres", {}, "clear"],
    ["NO_TLS/postgres?sslmode=prefer", {}, "clear"],
    ["either:pw@HERE/postgres?sslmode=allow", {}, "clear"],
    ["tls_only:pw@HERE/postgres?sslmode=allow", {}, "tls"],
    ["tls_only:pw@HERE/postgres?sslmode=disable", {}, /^2: .*pg_hba/],
    ["tls_only:wrong@HERE/postgres", {}, /^2: .*password authentication failed/],
    ["clear_only:wrong@HERE/postgres", {}, /^2: .*password authentication failed/],
    ["clear_only:pw@HERE/postgres?sslmode=require", {}, /^2: .*pg_hba/],
    ["either@HERE/postgres", {}, /^2: .*wants a password/],
    ["either:pw@HERE/postgres?ssl=true", {}, "tls"],
    ["either:pw@HERE/postgres", { PGSSLMODE: "require" }, "tls"],
    ["either:pw@HERE/postgres", { PGSSLMODE: "disable" }, "clear"],
    ["either:pw@HERE/postgres?sslmode=disable", { PGSSLMODE: "require" }, "clear"],
    ["either:pw@HERE/postgres", { PGSSLMODE: "required" }, /^2: PGSSLMODE must be one of/],
    ["NO_TLS/postgres", { PGSSLMODE: "require" }, /^2: No TLS/],
    ["either:pw@HERE/postgres", { PGSSLMODE: "verify-full", PGSSLROOTCERT: "ROOT" }, "tls"],
    ["either:pw@HERE/postgres", { PGSSLMODE: "require", PGSSLROOTCERT: "FOLDER/other.crt" }, /^2: No TLS/],
    ["either:pw@HERE/postgres?sslmode=require", { HOME: "FOLDER" }, /^2: No TLS/],
    ["either:pw@HERE/postgres?sslmode=verify-ca&sslrootcert=FOLDER/none", {}, /^2: .*cannot be read/],
    ["either:pw@db.invalid:PORT/postgres?hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert=ROOT", {}, "tls"],
    ["either:pw@db.invalid:PORT/postgres?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert=ROOT", {}, /^2: No TLS/],
    ["localhost@HERE/postgres", { PGSSLCERT: "ROOT", PGSSLKEY: "FOLDER/key" }, "tls"],
    ["localhost@HERE/postgres", {}, /^2: .*client certificate/],
    ["either:pw@HERE/postgres?sslmode=require&channel_binding=require", {}, "tls"],
    ["either:pw@HERE/postgres?sslmode=disable&channel_binding=require", {}, /^2: channel_binding/],
    ["unhashed:pw@HERE/postgres?channel_binding=require", {}, /^2: channel_binding/],
    // Had the password been sent, the server would have called it wrong.
    ["unhashed:wrong@HERE/postgres?channel_binding=require", {}, /^2: channel_binding/],
    ["trusted@HERE/postgres", { PGCHANNELBINDING: "require" }, /^2: channel_binding/],
    ["either:pw@DOWN,HERE/postgres?target_session_attrs=read-write", {}, "tls"],
    ["either:pw@HERE/postgres?target_session_attrs=standby", {}, /^1: No Postgres at \S+ is standby/],
    ["either:pw@DOWN/postgres", {}, /^1: Cannot reach/],
    [`odd:${ODD_PASSWORD}@HERE/postgres`, {}, "tls"],
    ["odd@HERE/postgres?passfile=FOLDER/pgpass", {}, "tls"],
    ["either@HERE/postgres", { PGPASSFILE: "FOLDER/pgpass" }, "tls"],
    ["127.0.0.1?dbname=postgres&port=PORT", { PGUSER: "either", PGPASSWORD: "pw" }, "tls"],
    ["either:pw@/postgres?service=app", { PGSERVICEFILE: "FOLDER/services" }, "clear"],
    ["either:pw@HERE/postgres?service=none", { PGSERVICEFILE: "FOLDER/services" }, /^2: .*not defined/],
    ["either:pw@HERE/postgres?keepalives_idle=30&keepalives_count=5&gssencmode=disable", {}, "tls"],
    ["either:pw@HERE/postgres?sslmod=verify-full", {}, /^2: coldthread cannot honour sslmod /],
  ])("%s with %j", async ([given, env, expected]) => {
    const url = prepare(given, env);
    expect(await psql(url)).toBe(typeof expected === "string" ? expected : "refused");
    expect(await connect(url)).toEqual(typeof expected === "string" ? expected : expect.stringMatching(expected));
  });
});

test.for<[string, Record<string, string>, RegExp]>([
  ["either:pw@HERE/postgres?gssencmode=require", {}, /cannot honour gssencmode/],
  ["either:pw@HERE/postgres", { PGREQUIREAUTH: "scram-sha-256" }, /cannot honour PGREQUIREAUTH/],
  ["either:pw@HERE/postgres?sslcrldir=FOLDER", {}, /cannot honour sslcrldir/],
  ["either:pw@HERE/postgres?constructor=x", {}, /cannot honour constructor/],
  ["either:pw@HERE/postgres?sslrootcert=FOLDER/other.crt", {}, /No TLS/],
  ["either:pw@HERE/postgres?sslmode=verify-full&ssl=true", {}, /No TLS/],
  ["either:pw@HERE/postgres?connect_timeout=soon", {}, /connect_timeout .*not a number/],
  ["either:secret/half@HERE/postgres", {}, /^2: The database URL cannot be used\. Write it as/],
])("%s with %j is refused, not weakened", async ([url, env, why]) => {
  const outcome = await connect(prepare(url, env));
  expect(outcome).toMatch(/^2: /);
  expect(outcome).toMatch(why);
  expect(outcome).not.toMatch(/secret|half/);
});

test("options reach the server", async () => {
  const url = prepare("either:pw@HERE/postgres?options=-c+timezone%3DEtc/GMT+2&statement_timeout=7000", {});
  const query = "select current_setting('timezone') as zone, current_setting('statement_timeout') as timeout";
  expect(await testContext({ url }).db.query(query)).toEqual([{ zone: "Etc/GMT+2", timeout: "7s" }]);
});

test("any user, password and database survive the URL", () => {
  const text = fc.string({ unit: "grapheme", minLength: 1 });
  const survives = fc.property(text, text, text, (user, password, dbname) => {
    const [u, p, d] = [user, password, dbname].map(encodeURIComponent);
    const expected = { user, password, dbname, host: "::1,b", port: "1," };
    expect(readParameters(`postgresql://${u}:${p}@[::1]:1,b/${d}`, {})).toEqual(expected);
  });
  fc.assert(survives, { seed: 1 });
});
