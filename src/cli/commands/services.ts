// The commands `worker`, `serve` and `token`.
import type { Command } from "commander";
import type { Timing } from "../../../workers/worker-context.js";
import { UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { Context } from "../../core/context.js";
import type { Token } from "../../maintenance/tokens.js";
import type { EndpointAddress } from "../../monitoring/endpoint.js";
import { ROLES } from "../../settings/settings.js";
import { DAY, parseDuration } from "../../settings/units.js";
import { examples } from "../shared/flags.js";
import { formatRow, formatTime, print, printNotice } from "../shared/output.js";
import { printResult, wantsJson, withContext } from "../shared/run-command.js";

interface WorkerFlags {
  metricsPort?: string;
  metricsHost?: string;
}

export function addWorker(program: Command): void {
  program
    .command("worker")
    .description("run queued sweeps and restores, and the schedule; SIGTERM finishes the jobs in hand")
    .option("--metrics-port <port>", "serve /metrics, /healthz and /readyz on this port")
    .option("--metrics-host <address>", "where to listen (default: 127.0.0.1); others need COLDTHREAD_METRICS_TOKEN")
    .addHelpText(
      "after",
      examples(
        "worker",
        "worker --metrics-port 9464",
        "worker --config support-bot.yaml --queue-url redis://127.0.0.1:6379",
      ),
    )
    .action(async (flags: WorkerFlags, command: Command) => {
      const timing = timingFromEnvironment();
      const address = metricsAddress(flags);
      await runUntilSignal(command, async (context, signal) => {
        const { runWorker } = await import("../../../workers/worker.js");
        if (!address) return runWorker(context, { signal, timing });
        const { withEndpoint } = await import("../../monitoring/endpoint.js");
        return withEndpoint(context, address, (monitoredContext) => runWorker(monitoredContext, { signal, timing }));
      });
    });
}

function metricsAddress({ metricsPort, metricsHost }: WorkerFlags): EndpointAddress | undefined {
  if (metricsPort !== undefined) {
    const port = parsePort(metricsPort, "--metrics-port");
    return { port, host: metricsHost || "127.0.0.1", token: secretFromEnvironment("COLDTHREAD_METRICS_TOKEN") };
  }
  if (metricsHost === undefined) return undefined;
  throw new UsageError("--metrics-host needs a port", { hint: "Add --metrics-port 9464." });
}

interface ServeFlags {
  port: string;
  host: string;
  workers: boolean;
  sign?: string;
}

export function addServe(program: Command): void {
  program
    .command("serve")
    .description("serve the web console and the HTTP API, and run workers")
    .option("--port <number>", "0 takes any that is free", "8420")
    .option("--host <address>", "the address to listen on", "127.0.0.1")
    .option("--no-workers", "leave jobs and the schedule to `coldthread worker`")
    .option("--sign <key-file>", "sign evidence bundles with this private Ed25519 key")
    .addHelpText("after", examples("serve", "serve --port 0 --no-workers"))
    .action(async (flags: ServeFlags, command: Command) => {
      const { host, workers, sign } = flags;
      // Node would take an empty host for every address.
      if (host.trim() === "") throw new UsageError("--host is empty", { hint: "Give an address, or leave it out." });
      const options = {
        ...{ host, workers, port: parsePort(flags.port, "--port"), timing: timingFromEnvironment() },
        apiToken: secretFromEnvironment("COLDTHREAD_API_TOKEN"),
        oidcClientSecret: secretFromEnvironment("COLDTHREAD_OIDC_CLIENT_SECRET"),
        signingKey: sign ? await (await import("../../compliance/signing-keys.js")).readSigningKey(sign) : undefined,
      };
      await runUntilSignal(command, async (context, signal) => {
        const { serve } = await import("../../server/serve.js");
        const { url, signInLink, stopped } = await serve(context, { ...options, signal });
        await printResult(command, { url, signInLink }, () => describeListening(url, signInLink));
        await stopped;
      });
    });
}

function describeListening(url: string, signInLink: string | null): string[] {
  if (!signInLink) return [`Listening on ${url}`];
  return [
    `Listening on ${url}`,
    "No credential is set up. This link signs you in as an administrator, once, within an hour:",
    `  ${signInLink}`,
    "For lasting access, run `coldthread token add NAME --role ROLE`.",
  ];
}

const TIMING_VARIABLES: Record<keyof Timing, string> = {
  lock: "COLDTHREAD_WORKER_LOCK",
  retry: "COLDTHREAD_WORKER_RETRY",
  thaw: "COLDTHREAD_WORKER_THAW",
  heal: "COLDTHREAD_WORKER_HEAL",
  tick: "COLDTHREAD_WORKER_TICK",
  collect: "COLDTHREAD_WORKER_COLLECT",
};

/** For a command that runs until SIGINT or SIGTERM aborts `signal`, and logs JSON to stderr. */
async function runUntilSignal(
  command: Command,
  run: (context: Context, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const stop = new AbortController();
  // Only the first is caught: a second signal ends the process at once, which is safe too.
  const onSignal = (): void => {
    process.off("SIGINT", onSignal).off("SIGTERM", onSignal);
    stop.abort();
  };
  process.on("SIGINT", onSignal).on("SIGTERM", onSignal);
  const { pino } = await import("pino");
  const format = {
    timestamp: pino.stdTimeFunctions.isoTime,
    formatters: { level: (level: string) => ({ level }) },
  };
  await withContext(command, (context) => run(context, stop.signal), pino(format, process.stderr));
  // A client that is still trying to reach a dead Redis would keep the process.
  setTimeout(() => process.exit(), 1000).unref();
}

function timingFromEnvironment(): Partial<Timing> {
  const given = Object.entries(TIMING_VARIABLES).filter(([, name]) => process.env[name]);
  return Object.fromEntries(
    given.map(([key, name]) => {
      const time = parseDuration(process.env[name] ?? "", name);
      if (time >= 10 && time <= 86_400_000) return [key, time];
      throw new UsageError(`${name} must be from 10ms to 1d`, { hint: "Unset it to use the default." });
    }),
  );
}

function parsePort(text: string, flag: string): number {
  if (/^\d{1,5}$/.test(text) && Number(text) <= 65_535) return Number(text);
  throw new UsageError(`${flag}: ${quoted(text)} is not a port`, { hint: "Give a number from 0 to 65535." });
}

/** Trims the secret: one that was read from a file often ends in a newline, which no header can carry. */
function secretFromEnvironment(variable: string): string | undefined {
  return process.env[variable]?.trim() || undefined;
}

const TOKEN_WIDTHS = [24, 22, 16, 16];
const importTokens = (): Promise<typeof import("../../maintenance/tokens.js")> => import("../../maintenance/tokens.js");

export function addTokenCommands(program: Command): void {
  const token = program
    .command("token")
    .description("named tokens for `serve`")
    .addHelpText("after", examples("token add priya --role compliance", "token list", "token revoke priya"));

  token
    .command("add")
    .description("make a token and print it, this once")
    .argument("<name>", "whom the journal is to name")
    .requiredOption(
      "--role <roles>",
      `${ROLES.join(", ")}; or several, with commas`,
      (given, earlier: string[] = []) => [...earlier, ...given.split(",")],
    )
    .option("--expires <duration>", "such as 90d (default: never)")
    .addHelpText(
      "after",
      examples("token add priya --role compliance --expires 90d", "token add bot --role application"),
    )
    .action(async (name: string, flags: { role: string[]; expires?: string }, command: Command) => {
      const request = { name, roles: flags.role, lifetime: parseLifetime(flags.expires) };
      const added = await withContext(command, async (context) => (await importTokens()).addToken(context, request));
      await printResult(command, added, () => added.token);
      if (!wantsJson(command))
        printNotice("Keep this token now. Only its hash is stored, so it cannot be shown again.");
    });

  token
    .command("list")
    .description("list the tokens, revoked ones too")
    .addHelpText("after", examples("token list", "token list --json"))
    .action(async (_flags: object, command: Command) => {
      const tokens = await withContext(command, async (context) => (await importTokens()).listTokens(context));
      const json = wantsJson(command);
      const heading = formatRow(["NAME", "ROLES", "ADDED (UTC)", "LAST USED", "STANDING"], TOKEN_WIDTHS);
      if (!json) await print(tokens.length > 0 ? heading : "There are no tokens.");
      for (const listed of tokens) await print(json ? JSON.stringify(listed) : describeToken(listed));
    });

  token
    .command("revoke")
    .description("revoke a token, and end its sessions")
    .argument("<name>")
    .addHelpText("after", examples("token revoke priya"))
    .action(async (name: string, _flags: object, command: Command) => {
      const revoked = await withContext(command, async (context) => (await importTokens()).revokeToken(context, name));
      await printResult(command, revoked, () => `Revoked ${quoted(revoked.name)}. Its sessions have ended.`);
    });
}

function parseLifetime(text: string | undefined): number | undefined {
  const lifetime = text === undefined ? undefined : parseDuration(text, "--expires");
  if (lifetime === undefined || (lifetime > 0 && lifetime <= 36_500 * DAY)) return lifetime;
  throw new UsageError("--expires must be over 0, and at most a hundred years", { hint: "Leave it out for never." });
}

function describeToken(token: Token): string {
  const { name, roles, createdAt, lastUsedAt } = token;
  return formatRow(
    [name, roles.join(","), formatTime(createdAt), formatTime(lastUsedAt), describeValidity(token)],
    TOKEN_WIDTHS,
  );
}

function describeValidity({ revokedAt, expiresAt }: Token): string {
  if (revokedAt) return `revoked ${formatTime(revokedAt)}`;
  if (!expiresAt) return "valid";
  return `${expiresAt > new Date() ? "valid until" : "expired"} ${formatTime(expiresAt)}`;
}
