import type { Context } from "../../src/index.js";
import { type RunningServer, type ServeOptions, serve } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";

export const API_TOKEN = "an-admin-token-of-more-than-32-characters";

/** A server on a free loopback port, whose log is kept. `admin` calls it with `API_TOKEN`. */
export async function startServer(context: Context, options: ServeOptions = {}) {
  const logged: object[] = [];
  const note = (fields: object, message: string) => void logged.push({ ...fields, message });
  const log = { info: note, warn: note, error: note };
  const server = await serve({ ...context, log }, { apiToken: API_TOKEN, timing: { retry: 10 }, ...options });
  onCleanup(() => server.close());
  return { ...server, logged, admin: bearer(server, API_TOKEN) };
}

export function clientOf({ url }: Pick<RunningServer, "url">, headers: Record<string, string> = {}) {
  const send = async (method: string, path: string, body?: unknown) => {
    const text = typeof body === "string" || body === undefined ? body : JSON.stringify(body);
    const response = await fetch(url + path, { method, headers, body: text, redirect: "manual" });
    const bytes = Buffer.from(await response.arrayBuffer());
    const isJson = response.headers.get("content-type")?.includes("json");
    return { status: response.status, headers: response.headers, bytes, body: isJson && JSON.parse(bytes.toString()) };
  };
  return {
    send,
    get: (path: string) => send("GET", path),
    post: (path: string, body?: unknown) => send("POST", path, body),
  };
}

export const bearer = (server: Pick<RunningServer, "url">, token: string) =>
  clientOf(server, { authorization: `Bearer ${token}` });

/** Signs in as the console does. */
export async function signIn(server: Pick<RunningServer, "url">, token: string) {
  const answer = await clientOf(server).post("/auth/sign-in", { token });
  const cookie = answer.headers.get("set-cookie")?.split(";")[0] ?? "";
  return { answer, cookie, ...clientOf(server, { cookie, "x-csrf-token": answer.body.csrfToken ?? "" }) };
}

export const threadPath = (threadId: string, rest = "") => `/api/v1/threads/${encodeURIComponent(threadId)}${rest}`;
