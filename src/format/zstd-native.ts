import type { Transform } from "node:stream";
import { promisify } from "node:util";
import zlib from "node:zlib";
import { MAX_WINDOW_LOG } from "./header.js";
import type { Codec, CodecStream } from "./zstd-codec.js";
import { BATCH_BYTES, INLINE_BYTES } from "./zstd-codec.js";

interface Options {
  params?: Record<number, number>;
  chunkSize?: number;
  pledgedSrcSize?: number;
  maxOutputLength?: number;
}

type Callback = (error: Error | null, output: Buffer) => void;

/** What Node 22.15 added to `node:zlib`. */
interface Zstd {
  zstdCompressSync(input: Buffer, options: Options): Buffer;
  zstdDecompressSync(input: Buffer, options: Options): Buffer;
  zstdCompress(input: Buffer, options: Options, callback: Callback): void;
  zstdDecompress(input: Buffer, options: Options, callback: Callback): void;
  createZstdCompress(options: Options): Transform;
  createZstdDecompress(options: Options): Transform;
}

/** zstd's own numbers for its parameters. */
const LEVEL = 100;
const WINDOW_LOG = 101;
const LONG_DISTANCE = 160;
const CHECKSUM = 201;

const PARAMS = { [LEVEL]: 3, [CHECKSUM]: 1 };

function codecOf(zstd: Zstd): Codec {
  const compressInPool = promisify(zstd.zstdCompress);
  const decompressInPool = promisify(zstd.zstdDecompress);
  return {
    async compress(content, level) {
      const params = { ...PARAMS, [LEVEL]: level };
      // The result is a view of its chunk, and keeps all of it alive.
      const options = { params, pledgedSrcSize: content.length, chunkSize: 1024 + (content.length >> 2) };
      return (content.length <= INLINE_BYTES ? zstd.zstdCompressSync : compressInPool)(content, options);
    },
    async decompress(frame, size) {
      const options = { chunkSize: size + 64, maxOutputLength: size + 1 };
      try {
        return await (size <= INLINE_BYTES ? zstd.zstdDecompressSync : decompressInPool)(frame, options);
      } catch (error) {
        if (isRefusal(error)) return null;
        throw error;
      }
    },
    compressor(sizeHint) {
      const params = { ...PARAMS, [WINDOW_LOG]: MAX_WINDOW_LOG, [LONG_DISTANCE]: sizeHint > BATCH_BYTES ? 1 : 0 };
      return streamOf(zstd.createZstdCompress({ params, chunkSize: BATCH_BYTES / 4 }));
    },
    decompressor: () => streamOf(zstd.createZstdDecompress({ chunkSize: BATCH_BYTES })),
  };
}

function streamOf(transform: Transform): CodecStream {
  const output: Buffer[] = [];
  let settle: (error?: Error | null) => void = () => {};
  transform.on("data", (chunk: Buffer) => output.push(chunk));
  transform.on("error", (error) => settle(error));
  transform.on("close", () => settle());
  return {
    push: (input, last) =>
      new Promise((resolve, reject) => {
        settle = (error) => {
          settle = () => {};
          if (!error) resolve(output.splice(0));
          else if (isRefusal(error)) resolve(null);
          else reject(error);
        };
        if (transform.destroyed) settle(transform.errored);
        else if (last) transform.end(input);
        else transform.write(input, (error) => settle(error));
      }),
    close: () => void transform.destroy(),
  };
}

/** Whether the input was at fault, rather than this machine. */
function isRefusal(error: unknown): boolean {
  const { code = "" } = error as NodeJS.ErrnoException;
  return /^(ZSTD_error_(?!memory_allocation)|Z_BUF_ERROR|ERR_BUFFER_TOO_LARGE)/.test(code);
}

/** Undefined where `node:zlib` has no zstd. */
export const nativeCodec: Codec | undefined = "zstdCompress" in zlib ? codecOf(zlib as unknown as Zstd) : undefined;
