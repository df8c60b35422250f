import { archive, type Context, eraseAll, expire } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";
import { EVERYTHING, testContext } from "./coldthread.js";
import type { TestDatabase } from "./postgres.js";
import { type ProxiedRequest, startStoreProxy } from "./store-proxy.js";
import type { S3Target } from "./stores.js";

export const AT_ONCE = { keep: "0s", grace: "0s", thenDelete: true };

/** Runs commands on the bucket, each as a new process would. Each returns the requests that it sent. */
export async function countingSite(db: TestDatabase, target: S3Target) {
  const requests: ProxiedRequest[] = [];
  const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL, (request) => void requests.push(request));
  onCleanup(() => proxy.close());
  const env = { ...target.env, AWS_ENDPOINT_URL: proxy.url };
  const requestsOf = async (command: (context: Context) => Promise<unknown>) => {
    const context = testContext(db, { store: target.url, retention: AT_ONCE }, env);
    await command(context).finally(() => context.close());
    return requests.splice(0);
  };
  const archiveFirst = (threadIds: string[]) => requestsOf((context) => archive(context, { ...EVERYTHING, threadIds }));
  return {
    async toExpire(threadIds: string[]) {
      await archiveFirst(threadIds);
      return requestsOf(async (context) => {
        const { expired } = await expire(context);
        if (expired !== threadIds.length) throw new Error(`${expired} of ${threadIds.length} archives expired`);
      });
    },
    async toErase(threadIds: string[], { live = false } = {}) {
      if (!live) await archiveFirst(threadIds);
      return requestsOf(async (context) => {
        const { outcome } = await eraseAll(context, { threadIds, reason: "asked", overrideRetention: true });
        if (outcome !== "erased") throw new Error(`The erasure is ${outcome}`);
      });
    },
  };
}

/** A listing whose answer can grow with everything in the store, or in the bucket. */
export function listsEverything({ operation, query }: ProxiedRequest, { prefix }: S3Target): boolean {
  const listed = query.get("prefix") ?? "";
  return operation.startsWith("List") && query.get("max-keys") !== "1" && `${prefix}/`.startsWith(listed);
}
