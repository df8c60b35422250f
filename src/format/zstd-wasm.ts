import { createRequire } from "node:module";
import { Worker } from "node:worker_threads";
import { asBuffer } from "../db/copy.js";
import { unwritable } from "./bytes.js";
import { type Codec, type CodecStream, INLINE_BYTES, MAX_BATCH_BYTES } from "./zstd-codec.js";

/** The package's own entry shares one instance, which a large stream would exhaust and an abort would end for good. */
const BINDING = "zstd-codec/lib/zstd-codec-binding-wasm.js";
const require = createRequire(import.meta.url);

let inline: Engine | undefined;
let thread: EngineThread | undefined;
let lastStream = 0;

function liveThread(): EngineThread {
  if (!thread || thread.failure) thread = new EngineThread(require.resolve(BINDING));
  return thread;
}

async function once(job: Job, contentSize: number): Promise<Buffer | null> {
  let output: Uint8Array[] | null;
  if (contentSize > INLINE_BYTES) {
    output = await liveThread().run(job);
  } else {
    inline ??= createEngine(require(BINDING), MAX_BATCH_BYTES);
    output = await inline(job);
  }
  return output?.[0] ? asBuffer(output[0]) : null;
}

function openStream(compress: boolean): CodecStream {
  const home = liveThread();
  const stream = ++lastStream;
  return {
    push: async (input, last) =>
      (await home.run({ kind: "push", stream, compress, input, last }))?.map(asBuffer) ?? null,
    close: () => void home.run({ kind: "close", stream }).catch(() => {}),
  };
}

/** zstd-codec, loaded at its first use. */
export const wasmCodec: Codec = {
  async compress(input, level) {
    const frame = await once({ kind: "compress", input, level }, input.length);
    if (!frame) throw unwritable("zstd failed");
    return frame;
  },
  decompress: (input, size) => once({ kind: "decompress", input }, size),
  compressor: () => openStream(true),
  decompressor: () => openStream(false),
};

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
class EngineThread {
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

type Job =
  | { kind: "compress"; input: Uint8Array; level: number }
  | { kind: "decompress"; input: Uint8Array }
  | { kind: "push"; stream: number; compress: boolean; input: Uint8Array; last: boolean }
  | { kind: "close"; stream: number };

/** Gives null where zstd refused the input. Each output owns its memory. */
type Engine = (job: Job) => Promise<Uint8Array[] | null>;

interface Vector {
  resize(size: number, fill: number): void;
}

interface BindingStream {
  begin(level?: number): boolean;
  transform(input: Uint8Array, emit: (output: Uint8Array) => void): boolean;
  flush(emit: (output: Uint8Array) => void): boolean;
  end(emit: (output: Uint8Array) => void): boolean;
  delete(): void;
}

/** One instance of zstd-codec's module, with a fixed heap of 16 MB. */
interface Binding {
  VectorU8: new () => Vector;
  cloneToVector(vector: Vector, bytes: Uint8Array): void;
  toTypedArrayView(vector: Vector): Uint8Array;
  ZstdCodec: new () => {
    compress(output: Vector, input: Vector, level: number): number;
    decompress(output: Vector, input: Vector): number;
  };
  ZstdCompressStreamBinding: new () => BindingStream;
  ZstdDecompressStreamBinding: new () => BindingStream;
}

type Instantiate = (hooks: object) => void;

/**
 * Runs jobs on zstd-codec, none of which takes or gives more than `mostBytes`.
 * A worker thread runs this function from its source text, so it must use nothing from outside itself.
 */
function createEngine(instantiate: Instantiate, mostBytes: number): Engine {
  const STREAM_LEVEL = 3;
  const MOST_IDLE = 2;
  const idle: Binding[] = [];
  // A stream has an instance to itself: an 8 MB window fills a heap, and no stream ever waits for another.
  const streams = new Map<number, Promise<{ binding: Binding; stream: BindingStream }>>();
  let oneShot: ReturnType<typeof loadOneShot> | undefined;

  // The instance is a thenable that resolves to itself, so a promise may only hold it wrapped.
  function load(): Promise<{ binding: Binding }> {
    return new Promise((resolve, reject) => {
      const hooks = {
        print: () => {},
        printErr: () => {},
        onAbort: (why: unknown) => reject(new Error(`zstd-codec did not load: ${why}`)),
        onRuntimeInitialized: () => resolve({ binding: hooks as unknown as Binding }),
      };
      instantiate(hooks);
    });
  }

  async function loadOneShot(): Promise<(input: Uint8Array, job: Job) => Uint8Array[] | null> {
    const { binding } = await load();
    const codec = new binding.ZstdCodec();
    // Sized once, since growing them would fragment the heap.
    const [source, target] = [new binding.VectorU8(), new binding.VectorU8()];
    source.resize(mostBytes, 0);
    target.resize(mostBytes, 0);
    return (input, job) => {
      binding.cloneToVector(source, input);
      const size =
        job.kind === "compress" ? codec.compress(target, source, job.level) : codec.decompress(target, source);
      return size < 0 ? null : [binding.toTypedArrayView(target).slice(0, size)];
    };
  }

  async function once(input: Uint8Array, job: Job): Promise<Uint8Array[] | null> {
    oneShot ??= loadOneShot();
    const current = oneShot;
    const run = await current;
    if (current !== oneShot) return once(input, job);
    try {
      return run(input, job);
    } catch {
      // After a trap or an abort the heap cannot be trusted.
      oneShot = undefined;
      return null;
    }
  }

  async function open(compress: boolean): Promise<{ binding: Binding; stream: BindingStream }> {
    const binding = idle.pop() ?? (await load()).binding;
    const stream = compress ? new binding.ZstdCompressStreamBinding() : new binding.ZstdDecompressStreamBinding();
    if (!(compress ? stream.begin(STREAM_LEVEL) : stream.begin())) throw new Error("zstd-codec did not start a stream");
    return { binding, stream };
  }

  async function push(job: Extract<Job, { kind: "push" }>, input: Uint8Array): Promise<Uint8Array[] | null> {
    const opening = streams.get(job.stream) ?? open(job.compress);
    streams.set(job.stream, opening);
    const { binding, stream } = await opening;
    const output: Uint8Array[] = [];
    let bytes = 0;
    const emit = (chunk: Uint8Array): void => {
      bytes += chunk.length;
      if (bytes > mostBytes) throw new RangeError("A block holds more than a block may");
      if (chunk.length > 0) output.push(chunk);
    };
    try {
      let fine = true;
      for (let at = 0; fine && at < input.length; at += 2 ** 17) {
        fine = stream.transform(input.subarray(at, at + 2 ** 17), emit);
      }
      if (!fine || !(job.last ? stream.end(emit) : stream.flush(emit))) return null;
      // Only an instance whose stream ended well is used again.
      if (job.last) {
        stream.delete();
        if (idle.length < MOST_IDLE) idle.push(binding);
      }
      return output;
    } catch {
      return null;
    }
  }

  return async (job) => {
    if (job.kind === "close") {
      streams.delete(job.stream);
      return [];
    }
    // The binding calls its input's constructor, which for a Buffer prints a warning.
    const input = new Uint8Array(job.input.buffer, job.input.byteOffset, job.input.length);
    return job.kind === "push" ? push(job, input) : once(input, job);
  };
}
