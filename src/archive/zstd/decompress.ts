import { ByteReader } from "../byte-reader.js";
import { damaged } from "../faults.js";
import type { Codec } from "./codec.js";
import { Frame } from "./frame.js";
import { BATCH_BYTES, BLOCK_BYTES } from "./sizes.js";

/** The content of the one zstd frame that `stored` must be. It ends without an error only if the frame was whole. */
export async function* decompress(stored: AsyncIterator<Buffer>, codec: Codec): AsyncGenerator<Buffer, void, void> {
  const frame = await Frame.open(new ByteReader(stored, "the zstd frame"));
  const declared = frame.contentSize;
  let size = 0;
  function counted(output: Buffer[] | null): Buffer[] {
    if (!output) throw damaged("the zstd frame cannot be decoded");
    for (const chunk of output) size += chunk.length;
    return output;
  }

  if (declared !== null && declared <= BATCH_BYTES) {
    const content = await codec.decompress(await frame.take(Number.POSITIVE_INFINITY), declared);
    yield* counted(content && [content]);
  } else {
    const stream = codec.decompressor();
    try {
      let running: Promise<Buffer[] | null> = Promise.resolve([]);
      while (!frame.ended) {
        // Counting blocks bounds the output of each call, however well they compress.
        const blocks = await frame.take(BATCH_BYTES / BLOCK_BYTES);
        const output = counted(await running);
        running = stream.push(blocks, frame.ended);
        // It is awaited later, or never if something else fails first.
        running.catch(() => {});
        yield* output;
      }
      yield* counted(await running);
    } finally {
      stream.close();
    }
  }
  if (declared !== null && size !== declared) throw damaged("the zstd frame is not of the size that it declares");
}
