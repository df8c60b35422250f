import { createRequire } from "node:module";
import { asBuffer } from "../../db/copy-format.js";
import { unwritable } from "../faults.js";
import type { Codec, CodecStream } from "./codec.js";
import { INLINE_BYTES, MAX_BATCH_BYTES } from "./sizes.js";
import { createEngine, type Engine, type Job } from "./wasm-engine.js";
import { EngineThread } from "./wasm-thread.js";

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
