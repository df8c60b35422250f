import type { ApiProblem, BodyOf, QueryOf, ResponseOf, RouteName, Routes } from "../../src/server/api/index.js";

/** The compiler checks these against the server's `ROUTES`, none of whose code enters the bundle. */
const ADDRESSES = {
  signInMethods: "get /auth/methods",
  signIn: "post /auth/sign-in",
  session: "get /api/v1/session",
  signOut: "post /api/v1/session/sign-out",
  overview: "get /api/v1/overview",
  threads: "get /api/v1/threads",
  person: "get /api/v1/person",
  search: "post /api/v1/search",
  thread: "get /api/v1/threads/{id}",
  replay: "get /api/v1/threads/{id}/replay",
  restore: "post /api/v1/threads/{id}/restore",
  verify: "post /api/v1/threads/{id}/verify",
  holds: "get /api/v1/holds",
  placeHold: "post /api/v1/holds",
  releaseHold: "post /api/v1/holds/release",
  erase: "post /api/v1/erasures",
  erasureReceipts: "post /api/v1/erasures/receipts",
  pendingErasures: "get /api/v1/erasures/pending",
  cancelErasure: "post /api/v1/erasures/cancel",
  erasePending: "post /api/v1/erasures/pending",
  export: "post /api/v1/exports",
  extract: "post /api/v1/extracts",
  pause: "post /api/v1/pause",
  resume: "post /api/v1/resume",
  sweep: "post /api/v1/sweeps",
  plan: "get /api/v1/plan",
  runs: "get /api/v1/runs",
  jobs: "get /api/v1/jobs",
  job: "get /api/v1/jobs/{jobId}",
  retryJob: "post /api/v1/jobs/{jobId}/retry",
  journal: "get /api/v1/journal",
  verifyJournal: "post /api/v1/journal/verify",
  report: "get /api/v1/report",
} as const satisfies { [N in RouteName]?: `${Routes[N]["method"]} ${Routes[N]["path"]}` };

type ConsoleRoute = keyof typeof ADDRESSES;

export interface Request<N extends ConsoleRoute> {
  query?: QueryOf<N>;
  body?: BodyOf<N>;
  jobId?: string;
  signal?: AbortSignal;
}

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
    cause?: unknown,
  ) {
    super(message, { cause });
  }
}

/** Whether the server, or something behind it, could not be reached. The same request may then succeed later. */
export function isOutage(error: unknown): boolean {
  return error instanceof ApiError && ["unreachable", "unavailable"].includes(error.code);
}

export function noAnswer(cause?: unknown): ApiError {
  return new ApiError("unreachable", "The server did not answer. Check your connection, and try again.", cause);
}

/** What requests need from the current session. main.tsx sets it. */
export const connection: { csrfToken: string | null; onSignedOut(): void } = { csrfToken: null, onSignedOut() {} };

export async function call<N extends ConsoleRoute>(name: N, request: Request<N> = {}): Promise<ResponseOf<N>> {
  return (await send(name, request)).json().catch((cause: unknown) => {
    throw noAnswer(cause);
  });
}

/** Fetches a file and saves it. Returns its name. */
export async function download(
  name: "report",
  request: Request<"report">,
  onHeaders?: (headers: Headers) => void,
): Promise<string> {
  const { file, content, headers } = await fetchFile(name, request);
  onHeaders?.(headers);
  save(file, content);
  return file;
}

export async function fetchFile<N extends "export" | "extract" | "report">(
  name: N,
  request: Request<N>,
): Promise<{ file: string; content: Blob; headers: Headers }> {
  const response = await send(name, request);
  const { headers } = response;
  const file = /filename="([^"]+)"/.exec(headers.get("content-disposition") ?? "")?.[1] ?? name;
  const content = await response.blob().catch((cause: unknown) => {
    throw new ApiError("failed", "The download broke off, so nothing was saved. Try again.", cause);
  });
  return { file, content, headers };
}

export function save(file: string, content: Blob): void {
  const address = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href: address, download: file }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

async function send<N extends ConsoleRoute>(
  name: N,
  { query, body, jobId = "", signal }: Request<N>,
): Promise<Response> {
  const [method, template = ""] = ADDRESSES[name].split(" ");
  // A thread's id goes in the query or the body, since a path cannot carry every id.
  const path = template.replace("{id}", "-").replace("{jobId}", encodeURIComponent(jobId));
  const pairs = Object.entries(query ?? {}).flatMap(([key, value]) =>
    [value ?? []].flat().map((item) => [key, String(item)]),
  );
  const posted = method === "post" && {
    body: JSON.stringify(body ?? {}),
    headers: { "content-type": "application/json", "x-csrf-token": connection.csrfToken ?? "" },
  };
  const address = pairs.length > 0 ? `${path}?${new URLSearchParams(pairs)}` : path;
  const response = await fetch(address, { method, signal, ...posted }).catch((cause: unknown) => {
    throw noAnswer(cause);
  });
  if (response.ok) return response;
  if (response.status === 401 && name !== "signIn" && name !== "session") connection.onSignedOut();
  // An error in any other form comes from a proxy.
  if (!response.headers.get("content-type")?.startsWith("application/problem+json")) {
    throw new ApiError(
      response.status >= 500 ? "unavailable" : "failed",
      `The server answered with error ${response.status}.`,
    );
  }
  const { code, detail }: ApiProblem = await response.json();
  throw new ApiError(code, detail);
}
