import { randomInt } from "node:crypto";
import { createServer } from "node:net";
import { UnavailableError } from "../base/errors.js";

export const LOOPBACK = "127.0.0.1";

const handedOut = new Set<number>();

/** Picks below the ephemeral range, so that no outgoing connection takes the port while its server restarts. */
export async function freePort(): Promise<number> {
  for (let attempt = 0; attempt < 200; attempt++) {
    const port = randomInt(20_000, 32_000);
    if (handedOut.has(port)) continue;
    handedOut.add(port);
    if (await canListen(port)) return port;
  }
  throw new UnavailableError(`Found no free port on ${LOOPBACK}.`);
}

function canListen(port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const server = createServer();
    server.once("error", () => resolve(false));
    server.listen(port, LOOPBACK, () => server.close(() => resolve(true)));
  });
}
