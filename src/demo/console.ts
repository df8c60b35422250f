import type { Context } from "../core/context.js";
import { addToken } from "../maintenance/tokens.js";
import { serve } from "../server/serve.js";
import { DISPUTE } from "./conversations.js";
import { seedDemoHistory } from "./furnish.js";

export interface DemoConsole {
  url: string;
  /** It carries a token of the throwaway database, so it works more than once. */
  signInLink: string;
  replayLink: string;
  stopped: Promise<void>;
}

export async function openConsole(context: Context): Promise<DemoConsole> {
  await seedDemoHistory(context);
  const { token } = await addToken(context, { name: "demo", roles: ["admin"] });
  // The demo's deployment has its worker already.
  const { url, stopped } = await serve(context, { workers: false });
  const replayLink = `${url}/#/replay?thread=${DISPUTE.threadId}`;
  return { url, signInLink: `${url}/#/sign-in?code=${token}`, replayLink, stopped };
}
