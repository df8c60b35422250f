import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { Token } from "../../maintenance/tokens.js";
import { DAY, parseDuration } from "../../settings/duration.js";
import { ROLES } from "../../settings/roles.js";
import { examples } from "../options.js";
import { complain, formatTime, print, row } from "../output.js";
import { printResult, wantsJson, withContext } from "../session.js";

const WIDTHS = [24, 22, 16, 16];
const operations = (): Promise<typeof import("../../maintenance/tokens.js")> => import("../../maintenance/tokens.js");

export function addToken(program: Command): void {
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
      const request = { name, roles: flags.role, lifetime: lifetimeOf(flags.expires) };
      const added = await withContext(command, async (context) => (await operations()).addToken(context, request));
      await printResult(command, added, () => added.token);
      if (!wantsJson(command)) complain("Keep this token now. Only its hash is stored, so it cannot be shown again.");
    });

  token
    .command("list")
    .description("list the tokens, revoked ones too")
    .addHelpText("after", examples("token list", "token list --json"))
    .action(async (_flags: object, command: Command) => {
      const tokens = await withContext(command, async (context) => (await operations()).listTokens(context));
      const json = wantsJson(command);
      const heading = row(["NAME", "ROLES", "ADDED (UTC)", "LAST USED", "STANDING"], WIDTHS);
      if (!json) await print(tokens.length > 0 ? heading : "There are no tokens.");
      for (const listed of tokens) await print(json ? JSON.stringify(listed) : describe(listed));
    });

  token
    .command("revoke")
    .description("revoke a token, and end its sessions")
    .argument("<name>")
    .addHelpText("after", examples("token revoke priya"))
    .action(async (name: string, _flags: object, command: Command) => {
      const revoked = await withContext(command, async (context) => (await operations()).revokeToken(context, name));
      await printResult(command, revoked, () => `Revoked ${quoted(revoked.name)}. Its sessions have ended.`);
    });
}

function lifetimeOf(text: string | undefined): number | undefined {
  const lifetime = text === undefined ? undefined : parseDuration(text, "--expires");
  if (lifetime === undefined || (lifetime > 0 && lifetime <= 36_500 * DAY)) return lifetime;
  throw new UsageError("--expires must be over 0, and at most a hundred years", { hint: "Leave it out for never." });
}

function describe(token: Token): string {
  const { name, roles, createdAt, lastUsedAt } = token;
  return row([name, roles.join(","), formatTime(createdAt), formatTime(lastUsedAt), standingOf(token)], WIDTHS);
}

function standingOf({ revokedAt, expiresAt }: Token): string {
  if (revokedAt) return `revoked ${formatTime(revokedAt)}`;
  if (!expiresAt) return "valid";
  return `${expiresAt > new Date() ? "valid until" : "expired"} ${formatTime(expiresAt)}`;
}
