import { Worker } from "node:worker_threads";
import { MAX_BATCH_BYTES } from "./sizes.js";
import { createEngine, type Engine, type Job } from "./wasm-engine.js";

/** Source text, since a file would be TypeScript in one place and JavaScript in another. */
const PROGRAM = `
  const { parentPort, workerData } = require("node:worker_threads");
  const __name = (named) => named; // tsx wraps each function in a call of this.
  const engine = (${createEngine})(require(workerData), ${MAX_BATCH_BYTES});
  parentPort.on("message", async ({ id, job }) => {
    const output = await engine(job);
    parentPort.postMessage({ id, output }, output?.map((chunk) => chunk.buffer));
  });`;

type Output = Awaited<ReturnType<Engine>>;

/** An engine on a worker thread, which keeps the process alive only while it has work. */
export class EngineThread {
  /** Why the thread ended. It is of no more use then. */
  failure: Error | undefined;
  private readonly worker: Worker;
  private readonly waiting = new Map<number, { resolve(output: Output): void; reject(error: Error): void }>();
  private lastId = 0;

  constructor(bindingPath: string) {
    // The application's flags could preload its own code, or have the program read as an ES module.
    this.worker = new Worker(PROGRAM, { eval: true, workerData: bindingPath, execArgv: [], env: {} });
    this.worker.on("message", ({ id, output }: { id: number; output: Output }) => {
      this.waiting.get(id)?.resolve(output);
      this.waiting.delete(id);
      if (this.waiting.size === 0) this.worker.unref();
    });
    this.worker.on("error", (error) => this.fail(error));
    this.worker.on("exit", () => this.fail(new Error("The zstd thread ended")));
  }

  run(job: Job): Promise<Output> {
    return new Promise((resolve, reject) => {
      if (this.failure) return reject(this.failure);
      const id = ++this.lastId;
      this.worker.postMessage({ id, job });
      this.waiting.set(id, { resolve, reject });
      this.worker.ref();
    });
  }

  private fail(error: Error): void {
    this.failure ??= error;
    for (const { reject } of this.waiting.values()) reject(this.failure);
    this.waiting.clear();
  }
}
