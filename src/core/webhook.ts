import { proxiedFetch, type SmallRequest } from "../base/proxy.js";
import type { Context } from "./context.js";

const TIMEOUT = 10_000;

interface WebhookEvent {
  event: "sweep" | "scrub";
  /** Null when nothing failed or was refused. */
  error: string | null;
  /** Counts only. */
  totals: object | null;
  /** A sweep's number in `runs`, and its status there. */
  run?: number | null;
  status?: keyof typeof ENDINGS;
  /** Whether this run does the job that the heartbeat watches. */
  nightly?: boolean;
}

const ENDINGS = { done: "succeeded", partial: "stopped early", paused: "was paused", failed: "failed" };

/** Posts to the webhook. Only a healthy nightly sweep pings the heartbeat, so that a stalled archiver shows as silence. */
export async function notify(context: Context, { nightly, ...fields }: WebhookEvent): Promise<void> {
  const { heartbeatUrl, webhookUrl } = context.settings.afterSweep;
  const { event, error, status = error === null ? "done" : "failed" } = fields;
  const ok = error === null;
  // Chat services show `text`, and would read angle brackets in it as links and mentions.
  const text = `coldthread ${event} ${ENDINGS[status]}${ok ? "" : `: ${error.replace(/</g, "‹").replace(/>/g, "›")}`}`;
  const body = JSON.stringify({ ...fields, status, ok, text });
  await Promise.all([
    webhookUrl && sendRequest(context, "webhook", webhookUrl, { method: "POST", body }),
    heartbeatUrl && ok && nightly && sendRequest(context, "heartbeat", heartbeatUrl, { method: "GET" }),
  ]);
}

/** Such URLs are secrets, so neither they nor an error that may quote them is logged. */
async function sendRequest(
  { log }: Context,
  name: string,
  url: string,
  request: Pick<SmallRequest, "method" | "body">,
): Promise<void> {
  const target = new URL(url);
  const headers: Record<string, string> = request.body ? { "content-type": "application/json" } : {};
  try {
    if (target.username || target.password) {
      const credentials = decodeURIComponent(`${target.username}:${target.password}`);
      headers.authorization = `Basic ${Buffer.from(credentials).toString("base64")}`;
      Object.assign(target, { username: "", password: "" });
    }
    const response = await proxiedFetch(target, { ...request, headers, signal: AbortSignal.timeout(TIMEOUT) });
    await response.body?.cancel();
    if (!response.ok) log.warn({}, `The ${name} answered ${response.status}. Check afterSweep.${name}Url.`);
  } catch {
    log.warn({}, `The ${name} could not be reached. Check afterSweep.${name}Url, and any proxy.`);
  }
}
