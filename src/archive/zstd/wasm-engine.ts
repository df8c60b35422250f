export type Job =
  | { kind: "compress"; input: Uint8Array; level: number }
  | { kind: "decompress"; input: Uint8Array }
  | { kind: "push"; stream: number; compress: boolean; input: Uint8Array; last: boolean }
  | { kind: "close"; stream: number };

/** Gives null where zstd refused the input. Each output owns its memory. */
export type Engine = (job: Job) => Promise<Uint8Array[] | null>;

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

export type Instantiate = (hooks: object) => void;

/**
 * Runs jobs on zstd-codec, none of which takes or gives more than `mostBytes`.
 * A worker thread runs this function from its source text, so it must use nothing from outside itself.
 */
export function createEngine(instantiate: Instantiate, mostBytes: number): Engine {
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
