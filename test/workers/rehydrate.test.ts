import { describe, expect, it } from "vitest";
import { archive, restoreOnQueue, show, UnavailableError } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING } from "../support/coldthread.js";
import { mustInject } from "../support/interference.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { coldStorage, startStoreProxy } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";
import { BACKENDS, deployment, onDownload, startWorker, until } from "./support.js";

describe.each(BACKENDS)("on %s", (backend) => {
  it.skipIf(!hasServer("seaweedfs"))("answers at once, waits for a thaw, finishes, and leaves no job", async () => {
    const target = s3Target();
    const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL);
    onCleanup(() => proxy.close());
    const env = { ...target.env, AWS_ENDPOINT_URL: proxy.url };
    const { context, db } = await deployment(backend, ["cold", "warm"], { store: target.url }, env);
    const before = await dumpRows(db);
    await archive(context, EVERYTHING);
    const { key } = await show(context, "cold");
    const glacier = coldStorage((asked) => asked.endsWith(key));
    proxy.hook = mustInject(glacier.hook);
    const worker = await startWorker(context, { thaw: 20, tick: 100, collect: 1000 });

    const answer = await restoreOnQueue(context, { all: true });
    expect(answer).toMatchObject({ restored: 1, failures: [{ threadId: "cold", exitCode: 6 }] });
    // More often than a failure would be retried.
    await until(() => worker.logged("waiting for a thaw").length > 4);
    glacier.finishThaws();
    await until(() => worker.logged("Restore finished").length);
    expect(worker.logged("Restore finished")).toMatchObject([{ restored: 2, skipped: 0, failed: 0 }]);
    expect(await dumpRows(db)).toEqual(before);
    await until(async () => (await db.admin("select from coldthread.jobs where kind = 'restore'")).length === 0);
  });

  it("retries a read that failed, and not an archive that is damaged", async () => {
    const { context } = await deployment(backend, ["fine", "flaky", "damaged"]);
    await archive(context, EVERYTHING);
    const [flaky, damaged] = [(await show(context, "flaky")).key, (await show(context, "damaged")).key];
    RUINS["a flipped byte"](pathOf(context, damaged));
    const worker = await startWorker(context);
    const retries = () => worker.logged("will be tried again").length;
    await onDownload(context, (key) => {
      if (key === flaky && retries() < 2) throw new UnavailableError("Down");
      expect(key === flaky || retries() === 0).toBe(true);
    });
    const report = await restoreOnQueue(context, { all: true });
    expect(report).toMatchObject({ restored: 2, skipped: 0, failures: [{ threadId: "damaged", exitCode: 5 }] });
    expect(retries()).toBe(2);
  });
});
