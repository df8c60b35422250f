// Two implementations of bare zstd: `node:zlib`'s from Node 22.15 on, and a WebAssembly one for earlier versions.

import { createRequire } from "node:module";
import type { Transform } from "node:stream";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import zlib from "node:zlib";
import { asBuffer } from "../db/copy.js";
import { unwritable } from "./bytes.js";
import { MAX_WINDOW_LOG } from "./header.js";

/** One zstd frame that is being written or read. Calls must not overlap, but `close` may come at any time. */
export interface CodecStream {
  /** What `input` gave, or null if zstd refused it. The input must not change until then. */
  push(input: Buffer, last: boolean): Promise<Buffer[] | null>;
  close(): void;
}

/** Bare zstd. Its decoders do not notice a frame that is cut short: zstd.ts does. */
export interface Codec {
  /** For up to `BATCH_BYTES`. The frame declares its size. */
  compress(content: Buffer, level: number): Promise<Buffer>;
  /** For a whole frame that declares up to `BATCH_BYTES`. Null if zstd refused it. */
  decompress(frame: Buffer, size: number): Promise<Buffer | null>;
  compressor(sizeHint: number): CodecStream;
  decompressor(): CodecStream;
}

/** The most that one block of a frame holds. */
export const BLOCK_BYTES: number = 128 * 1024;
/** The most content that goes through a codec in one call. An archive that fits is coded in one shot. */
export const BATCH_BYTES: number = 16 * BLOCK_BYTES;
/** The most that a batch takes in a frame, or that a decoder gives back with what it had held over. */
export const MAX_BATCH_BYTES: number = BATCH_BYTES + 2 * BLOCK_BYTES;
/** Up to here, handing work to another thread costs about as much as doing it. */
export const INLINE_BYTES: number = 128 * 1024;

interface NativeOptions {
  params?: Record<number, number>;
  chunkSize?: number;
  pledgedSrcSize?: number;
  maxOutputLength?: number;
}

type NativeCallback = (error: Error | null, output: Buffer) => void;

/** What Node 22.15 added to `node:zlib`. */
interface NativeZstd {
  zstdCompressSync(input: Buffer, options: NativeOptions): Buffer;
  zstdDecompressSync(input: Buffer, options: NativeOptions): Buffer;
  zstdCompress(input: Buffer, options: NativeOptions, callback: NativeCallback): void;
  zstdDecompress(input: Buffer, options: NativeOptions, callback: NativeCallback): void;
  createZstdCompress(options: NativeOptions): Transform;
  createZstdDecompress(options: NativeOptions): Transform;
}

/** zstd's own numbers for its parameters. */
const LEVEL = 100;
const WINDOW_LOG = 101;
const LONG_DISTANCE = 160;
const CHECKSUM = 201;

const NATIVE_PARAMS = { [LEVEL]: 3, [CHECKSUM]: 1 };

function nativeCodecOf(zstd: NativeZstd): Codec {
  const compressInPool = promisify(zstd.zstdCompress);
  const decompressInPool = promisify(zstd.zstdDecompress);
  return {
    async compress(content, level) {
      const params = { ...NATIVE_PARAMS, [LEVEL]: level };
      // The result is a view of its chunk, and keeps all of it alive.
      const options = { params, pledgedSrcSize: content.length, chunkSize: 1024 + (content.length >> 2) };
      return (content.length <= INLINE_BYTES ? zstd.zstdCompressSync : compressInPool)(content, options);
    },
    async decompress(frame, size) {
      const options = { chunkSize: size + 64, maxOutputLength: size + 1 };
      try {
        return await (size <= INLINE_BYTES ? zstd.zstdDecompressSync : decompressInPool)(frame, options);
      } catch (error) {
        if (isBadInput(error)) return null;
        throw error;
      }
    },
    compressor(sizeHint) {
      const params = {
        ...NATIVE_PARAMS,
        [WINDOW_LOG]: MAX_WINDOW_LOG,
        [LONG_DISTANCE]: sizeHint > BATCH_BYTES ? 1 : 0,
      };
      return nativeStreamOf(zstd.createZstdCompress({ params, chunkSize: BATCH_BYTES / 4 }));
    },
    decompressor: () => nativeStreamOf(zstd.createZstdDecompress({ chunkSize: BATCH_BYTES })),
  };
}

function nativeStreamOf(transform: Transform): CodecStream {
  const output: Buffer[] = [];
  let finishPush: (error?: Error | null) => void = () => {};
  transform.on("data", (chunk: Buffer) => output.push(chunk));
  transform.on("error", (error) => finishPush(error));
  transform.on("close", () => finishPush());
  return {
    push: (input, last) =>
      new Promise((resolve, reject) => {
        finishPush = (error) => {
          finishPush = () => {};
          if (!error) resolve(output.splice(0));
          else if (isBadInput(error)) resolve(null);
          else reject(error);
        };
        if (transform.destroyed) finishPush(transform.errored);
        else if (last) transform.end(input);
        else transform.write(input, (error) => finishPush(error));
      }),
    close: () => void transform.destroy(),
  };
}

/** Whether the input was at fault, rather than this machine. */
function isBadInput(error: unknown): boolean {
  const { code = "" } = error as NodeJS.ErrnoException;
  return /^(ZSTD_error_(?!memory_allocation)|Z_BUF_ERROR|ERR_BUFFER_TOO_LARGE)/.test(code);
}

/** Undefined where `node:zlib` has no zstd. */
export const nativeCodec: Codec | undefined =
  "zstdCompress" in zlib ? nativeCodecOf(zlib as unknown as NativeZstd) : undefined;

type EngineJob =
  | { kind: "compress"; input: Uint8Array; level: number }
  | { kind: "decompress"; input: Uint8Array }
  | { kind: "push"; stream: number; compress: boolean; input: Uint8Array; last: boolean }
  | { kind: "close"; stream: number };

/** Gives null where zstd refused the input. Each output owns its memory. */
type Engine = (job: EngineJob) => Promise<Uint8Array[] | null>;

type EngineOutput = Awaited<ReturnType<Engine>>;

/** The package's own entry shares one instance, which a large stream would exhaust and an abort would end for good. */
const BINDING = "zstd-codec/lib/zstd-codec-binding-wasm.js";
const require = createRequire(import.meta.url);

let inlineEngine: Engine | undefined;
let engineThread: EngineThread | undefined;
let lastStreamId = 0;

function runningThread(): EngineThread {
  if (!engineThread || engineThread.failure) engineThread = new EngineThread(require.resolve(BINDING));
  return engineThread;
}

async function runOneShot(job: EngineJob, contentSize: number): Promise<Buffer | null> {
  let output: Uint8Array[] | null;
  if (contentSize > INLINE_BYTES) {
    output = await runningThread().run(job);
  } else {
    inlineEngine ??= createEngine(require(BINDING), MAX_BATCH_BYTES);
    output = await inlineEngine(job);
  }
  return output?.[0] ? asBuffer(output[0]) : null;
}

function openWasmStream(compress: boolean): CodecStream {
  const thread = runningThread();
  const stream = ++lastStreamId;
  return {
    push: async (input, last) =>
      (await thread.run({ kind: "push", stream, compress, input, last }))?.map(asBuffer) ?? null,
    // This fails only if the thread has ended, which frees the stream too. `push` reports that failure.
    close: () => void thread.run({ kind: "close", stream }).catch(() => {}),
  };
}

/** zstd-codec, loaded at its first use. */
export const wasmCodec: Codec = {
  async compress(input, level) {
    const frame = await runOneShot({ kind: "compress", input, level }, input.length);
    if (!frame) throw unwritable("zstd failed");
    return frame;
  },
  decompress: (input, size) => runOneShot({ kind: "decompress", input }, size),
  compressor: () => openWasmStream(true),
  decompressor: () => openWasmStream(false),
};

/** Source text, since a file would be TypeScript in one place and JavaScript in another. */
const THREAD_SOURCE = `
  const { parentPort, workerData } = require("node:worker_threads");
  const __name = (named) => named; // tsx wraps each function in a call of this.
  const engine = (${createEngine})(require(workerData), ${MAX_BATCH_BYTES});
  parentPort.on("message", async ({ id, job }) => {
    const output = await engine(job);
    parentPort.postMessage({ id, output }, output?.map((chunk) => chunk.buffer));
  });`;

/** An engine on a worker thread, which keeps the process alive only while it has work. */
class EngineThread {
  /** Why the thread ended. It is of no more use then. */
  failure: Error | undefined;
  private readonly worker: Worker;
  private readonly waiting = new Map<number, { resolve(output: EngineOutput): void; reject(error: Error): void }>();
  private lastId = 0;

  constructor(bindingPath: string) {
    // The application's flags could preload its own code, or have the program read as an ES module.
    this.worker = new Worker(THREAD_SOURCE, { eval: true, workerData: bindingPath, execArgv: [], env: {} });
    this.worker.on("message", ({ id, output }: { id: number; output: EngineOutput }) => {
      this.waiting.get(id)?.resolve(output);
      this.waiting.delete(id);
      if (this.waiting.size === 0) this.worker.unref();
    });
    this.worker.on("error", (error) => this.fail(error));
    this.worker.on("exit", () => this.fail(new Error("The zstd thread ended")));
  }

  run(job: EngineJob): Promise<EngineOutput> {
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
 * Runs jobs on zstd-codec, none of which takes or gives more than `maxBytes`.
 * A worker thread runs this function from its source text, so it must use nothing from outside itself.
 */
function createEngine(instantiate: Instantiate, maxBytes: number): Engine {
  const STREAM_LEVEL = 3;
  const MAX_IDLE = 2;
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

  async function loadOneShot(): Promise<(input: Uint8Array, job: EngineJob) => Uint8Array[] | null> {
    const { binding } = await load();
    const codec = new binding.ZstdCodec();
    // Sized once, since growing them would fragment the heap.
    const [source, target] = [new binding.VectorU8(), new binding.VectorU8()];
    source.resize(maxBytes, 0);
    target.resize(maxBytes, 0);
    return (input, job) => {
      binding.cloneToVector(source, input);
      const size =
        job.kind === "compress" ? codec.compress(target, source, job.level) : codec.decompress(target, source);
      return size < 0 ? null : [binding.toTypedArrayView(target).slice(0, size)];
    };
  }

  async function runOnce(input: Uint8Array, job: EngineJob): Promise<Uint8Array[] | null> {
    oneShot ??= loadOneShot();
    const current = oneShot;
    const run = await current;
    if (current !== oneShot) return runOnce(input, job);
    try {
      return run(input, job);
    } catch {
      // Bad input can make the module trap or abort. Its heap cannot be trusted then, so the next job loads another.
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

  async function push(job: Extract<EngineJob, { kind: "push" }>, input: Uint8Array): Promise<Uint8Array[] | null> {
    const opening = streams.get(job.stream) ?? open(job.compress);
    streams.set(job.stream, opening);
    const { binding, stream } = await opening;
    const output: Uint8Array[] = [];
    let bytes = 0;
    const emit = (chunk: Uint8Array): void => {
      bytes += chunk.length;
      if (bytes > maxBytes) throw new RangeError("A block holds more than a block may");
      if (chunk.length > 0) output.push(chunk);
    };
    try {
      let ok = true;
      for (let at = 0; ok && at < input.length; at += 2 ** 17) {
        ok = stream.transform(input.subarray(at, at + 2 ** 17), emit);
      }
      if (!ok || !(job.last ? stream.end(emit) : stream.flush(emit))) return null;
      // Only an instance whose stream ended well is used again.
      if (job.last) {
        stream.delete();
        if (idle.length < MAX_IDLE) idle.push(binding);
      }
      return output;
    } catch {
      // Bad input can make the module trap or abort, or `emit` throw. The caller reports null as a refused frame.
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
    return job.kind === "push" ? push(job, input) : runOnce(input, job);
  };
}
