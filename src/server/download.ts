import { once } from "node:events";
import type { ServerResponse } from "node:http";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import type { BundleSink } from "../compliance/bundle.js";
import { TAR_END, tarHeader, tarPadding } from "../format/tar.js";

export type Write = (chunk: Uint8Array | string) => Promise<void>;

/**
 * Streams a file as fast as its reader takes it. A failure before the first byte becomes a problem as usual; a later
 * one breaks the connection, so that half a file never passes for a whole one.
 */
export async function download(
  response: ServerResponse,
  { type, name }: { type: string; name: string },
  produce: (write: Write, gone: AbortSignal) => Promise<unknown>,
): Promise<Response> {
  const gone = new AbortController();
  if (response.destroyed) gone.abort();
  response.on("close", () => gone.abort());
  const write: Write = async (chunk) => {
    gone.signal.throwIfAborted();
    if (!response.headersSent) {
      response.writeHead(200, { "Content-Type": type, "Content-Disposition": `attachment; filename="${name}"` });
    }
    if (!response.write(chunk)) await once(response, "drain", { signal: gone.signal });
  };
  await produce(write, gone.signal);
  response.end();
  return RESPONSE_ALREADY_SENT;
}

export function tarSink(write: Write): BundleSink {
  return {
    async add(name, size, body) {
      await write(tarHeader({ name, size }));
      for await (const chunk of body) await write(chunk);
      await write(tarPadding(size));
    },
    finish: () => write(TAR_END),
    async abort() {},
  };
}

export function fileName(kind: string, extension: string): string {
  return `coldthread-${kind}-${new Date().toISOString().slice(0, 19).replaceAll(":", "")}Z.${extension}`;
}
