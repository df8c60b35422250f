import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { examples } from "../options.js";
import { asService, portOf, secretIn, timingFromEnvironment } from "../service.js";
import { printResult } from "../session.js";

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
        ...{ host, workers, port: portOf(flags.port, "--port"), timing: timingFromEnvironment() },
        apiToken: secretIn("COLDTHREAD_API_TOKEN"),
        oidcClientSecret: secretIn("COLDTHREAD_OIDC_CLIENT_SECRET"),
        signingKey: sign ? await (await import("../../compliance/signing-keys.js")).readSigningKey(sign) : undefined,
      };
      await asService(command, async (context, signal) => {
        const { serve } = await import("../../server/serve.js");
        const { url, signInLink, stopped } = await serve(context, { ...options, signal });
        await printResult(command, { url, signInLink }, () => describe(url, signInLink));
        await stopped;
      });
    });
}

function describe(url: string, signInLink: string | null): string[] {
  if (!signInLink) return [`Listening on ${url}`];
  return [
    `Listening on ${url}`,
    "No credential is set up. This link signs you in as an administrator, once, within an hour:",
    `  ${signInLink}`,
    "For lasting access, run `coldthread token add NAME --role ROLE`.",
  ];
}
