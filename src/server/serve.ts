import type { KeyObject } from "node:crypto";
import { once, setMaxListeners } from "node:events";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { getRequestListener, RequestError } from "@hono/node-server";
import { Hono } from "hono";
import pLimit from "p-limit";
import { JobTracker } from "../../workers/job-tracker.js";
import { runWorker } from "../../workers/worker.js";
import type { Timing } from "../../workers/worker-context.js";
import { forLog, toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { attempts, sleep } from "../base/retry.js";
import { quoted } from "../base/text.js";
import { readStoreIdentity } from "../catalog/control.js";
import { catalogVersion } from "../catalog/migrate.js";
import type { Context } from "../core/context.js";
import { claimStore, startWithoutStore } from "../core/init.js";
import { Database } from "../db/database.js";
import { Monitor } from "../monitoring/monitor.js";
import { openQueues } from "../queue/queues.js";
import { MINUTE, SECOND } from "../settings/units.js";
import { readMarker } from "../store/layout.js";
import { type App, createApp, listRoutes } from "./app.js";
import type { Services } from "./handlers/call.js";
import { OverviewRefresher } from "./handlers/overview.js";
import { Authenticator, STRONG_TOKEN_LENGTH } from "./http/authenticator.js";
import { Oidc } from "./http/oidc.js";
import { problemResponse } from "./http/problems.js";
import { commonHeaders } from "./http/replies.js";
import { isLoopback, Site } from "./http/site.js";

export interface ServeOptions {
  /** 127.0.0.1 by default. */
  host?: string | undefined;
  /** By default, any that is free. */
  port?: number | undefined;
  /** False leaves the jobs to other processes. */
  workers?: boolean | undefined;
  timing?: Partial<Timing> | undefined;
  /** Does what `close` does, and works while it is starting too. */
  signal?: AbortSignal | undefined;
  /** One admin bearer token. */
  apiToken?: string | undefined;
  oidcClientSecret?: string | undefined;
  /** Signs evidence bundles. */
  signingKey?: KeyObject | undefined;
  /** In place of the package's own built console. */
  consoleFolder?: string | undefined;
}

export interface RunningServer {
  /** Where it listens, with no slash at the end. */
  url: string;
  /** Null if a credential is set up. It works once, within an hour. */
  signInLink: string | null;
  /** The methods and paths that it answers, besides the console's files. */
  routes: App["routes"];
  /** Settles once it has stopped. Rejects if its workers could not go on, which stops it. */
  stopped: Promise<void>;
  /** Finishes the requests and jobs in progress. The context stays open. */
  close(): Promise<void>;
}

/** Long enough for a thread id in a query. */
const MAX_HEADER_BYTES = 64 * 1024;
/** How long the requests in progress may take once the server is closing. */
const GRACE = 10 * SECOND;

/** How long a store that does not answer delays the start. */
const STORE_TIMEOUT = 5 * SECOND;

/**
 * Serves the console and the API, and runs workers. Returns once the server is listening and the workers are ready, or
 * are waiting for a store that is down.
 */
export async function serve(given: Context, options: ServeOptions = {}): Promise<RunningServer> {
  const monitor = new Monitor(given);
  const { context } = monitor;
  const { settings, log } = context;
  const { host = "127.0.0.1", port = 0, apiToken } = options;
  const storeIsUp = await initUnlessStoreIsDown(context);
  const queues = await openQueues(context);
  const server = createServer({
    maxHeaderSize: MAX_HEADER_BYTES,
    requestTimeout: MINUTE,
    keepAliveTimeout: 65 * SECOND,
  });
  const address = await listen(server, host, port).catch(async (error: unknown) => {
    await queues.close();
    throw error;
  });
  const url = urlOf(address);
  const closing = new AbortController();
  setMaxListeners(0, closing.signal);

  // Separate pools, so that a request never waits for a sweep, nor the check of a credential for a slow request.
  const { concurrency } = settings.limits;
  const db = new Database(settings, settings.limits, 2 * concurrency + 2);
  const authDb = new Database(settings, settings.limits, 3);
  const own: Context = { ...context, db, batchSlots: pLimit(concurrency) };
  const site = new Site(settings.server.url ?? url, isLoopback(address.address));
  const services: Services = {
    context: own,
    site,
    authenticator: new Authenticator(authDb, site, settings.server, apiToken, log),
    oidc: settings.server.oidc && new Oidc(settings.server.oidc, site, options.oidcClientSecret),
    jobs: new JobTracker(queues, closing.signal),
    monitor,
    signingKey: options.signingKey,
    closing: closing.signal,
  };
  const refresher = new OverviewRefresher(own, closing.signal);
  const app = createApp(services, refresher, options.consoleFolder);
  answerWith(server, app, services);

  const { workers = true, timing } = options;
  let onReady = (): void => {};
  const workerReady = new Promise<void>((resolve) => {
    onReady = resolve;
  });
  const { signal } = closing;
  const working = workers ? runWorker(context, { signal, timing, onReady }) : once(signal, "abort");
  const refreshing = refresher.run();
  const stopCopying = context.copier.watch();
  const stopped = Promise.race([working, once(signal, "abort")])
    .finally(async () => {
      closing.abort();
      const ended = await Promise.allSettled([stopListening(server), working, refreshing]);
      stopCopying();
      const closed = await Promise.allSettled([queues.close(), monitor.close(), db.close(), authDb.close()]);
      for (const result of [...ended, ...closed]) {
        if (result.status === "rejected") log.warn({ error: forLog(result.reason) }, "A part of the server failed");
      }
      log.info({}, "Server stopped");
    })
    .then(() => {});
  // It rejects only with the workers' failure, which is logged above. A caller that does not await it keeps its process.
  stopped.catch(() => {});
  const close = (): Promise<void> => {
    closing.abort();
    return stopped;
  };

  const signInLink = await createSignInLink(services, options.signal).catch(async (error: unknown) => {
    await close();
    throw error;
  });
  if (options.signal?.aborted) closing.abort();
  options.signal?.addEventListener("abort", () => closing.abort(), { signal });
  if (workers && storeIsUp) await Promise.race([workerReady, stopped]);
  if (apiToken && apiToken.length < STRONG_TOKEN_LENGTH) {
    log.warn(
      {},
      `COLDTHREAD_API_TOKEN is short enough to guess. Give it ${STRONG_TOKEN_LENGTH} random characters or more.`,
    );
  }
  if (!isLoopback(address.address) && !site.origin.startsWith("https:")) {
    log.warn({}, "This speaks plain HTTP beyond loopback. Put a TLS proxy before it, and set server.url.");
  }
  log.info({ url, workers }, "Server ready");
  return { url, signInLink, routes: listRoutes(app), stopped, close };
}

/**
 * Returns whether `init` ran to its end. The server can start while the store is down or full: the catalog still answers,
 * and whatever writes to the store checks it first.
 */
async function initUnlessStoreIsDown(context: Context): Promise<boolean> {
  const { db } = context;
  try {
    if ((await catalogVersion(db)) > 0 && (await readStoreIdentity(db))) await requirePromptStore(context);
    await claimStore(context);
    return true;
  } catch (error) {
    await startWithoutStore(context, error);
    return false;
  }
}

/** The server is at work by now, so a connection that drops is no reason to stop it. */
async function createSignInLink({ authenticator }: Services, signal?: AbortSignal): Promise<string | null> {
  for await (const _attempt of attempts({ first: 200, longest: 2 * SECOND, signal })) {
    try {
      return await authenticator.createSignInLink();
    } catch (error) {
      if (!toProblem(error).retryable) throw error;
    }
  }
  return null;
}

/** The store's own retries would hold the start up for minutes. */
async function requirePromptStore(context: Context): Promise<void> {
  const answered = new AbortController();
  const giveUp = (): void => {
    if (!answered.signal.aborted)
      throw new UnavailableError("The store does not answer", { hint: "Check COLDTHREAD_STORE." });
  };
  await Promise.race([context.store().then(readMarker), sleep(STORE_TIMEOUT, answered.signal).then(giveUp)]).finally(
    () => answered.abort(),
  );
}

async function listen(server: Server, host: string, port: number): Promise<AddressInfo> {
  try {
    await once(server.listen(port, host), "listening");
    return server.address() as AddressInfo;
  } catch (cause) {
    const { code } = Object(cause);
    throw new UsageError(`Cannot listen on ${quoted(host)}, port ${port} (${code})`, {
      hint: code === "EADDRINUSE" ? "Something else has that port: choose another --port." : "Check --host and --port.",
      cause,
    });
  }
}

function urlOf({ address, family, port }: AddressInfo): string {
  const reachable =
    { "0.0.0.0": "127.0.0.1", "::": "[::1]" }[address] ?? (family === "IPv6" ? `[${address}]` : address);
  return `http://${reachable}:${port}`;
}

function answerWith(server: Server, app: App, { context: { log }, closing }: Services): void {
  /** For what never reaches the app's own error handler: a request that cannot be read, or a throw that is no `Error`. */
  const errorHandler = (cause: unknown): Response | Promise<Response> => {
    const unreadable = cause instanceof RequestError;
    if (!unreadable) log.error({ error: forLog(cause) }, "Request failed");
    const error = unreadable ? new UsageError("The request's URL or Host cannot be read") : cause;
    return new Hono().use(commonHeaders, async () => problemResponse(error)).request("/");
  };
  // The globals belong to the program that embeds this server.
  const listener = getRequestListener(app.fetch, { overrideGlobalObjects: false, errorHandler });
  server.on("request", (request, response) => {
    response.on("finish", () => closing.aborted && setImmediate(() => server.closeIdleConnections()));
    void listener(request, response);
  });
}

async function stopListening(server: Server): Promise<void> {
  const timer = setTimeout(() => server.closeAllConnections(), GRACE);
  await once(server.close(), "close");
  clearTimeout(timer);
}
