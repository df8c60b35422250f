import { once } from "node:events";
import net from "node:net";
import { type Step, TransactionWatch } from "./steps.js";

export interface Passing {
  step: Step;
  /** `before` the server has the statement, or `after` it has answered and before the client hears. */
  when: "before" | "after";
  /** The threads and object keys that the transaction has named so far. */
  threads: string[];
  keys: string[];
  cut(): void;
}

export interface PostgresProxy {
  port: number;
  close(): void;
}

/** A loopback proxy that holds each known statement, and then its answer, for as long as `hook` takes. */
export async function startPostgresProxy(
  port: number,
  hook: (passing: Passing) => Promise<unknown>,
): Promise<PostgresProxy> {
  const cuts = new Set<() => void>();
  const server = net.createServer({ noDelay: true }, (client) => {
    const upstream = net.connect({ port, host: "127.0.0.1", noDelay: true });
    const cut = (): void => {
      cuts.delete(cut);
      client.destroy();
      upstream.destroy();
    };
    cuts.add(cut);
    const watch = new TransactionWatch();
    const read = messageReader();
    let unanswered: Omit<Passing, "when"> | undefined;
    relay(client, upstream, cut, async (chunk) => {
      const { statement, values } = read(chunk);
      const step = watch.see(statement, values);
      if (!step) return;
      const passing = { step, threads: [...watch.threads], keys: [...watch.keys], cut };
      await hook({ ...passing, when: "before" });
      unanswered = passing;
    });
    relay(upstream, client, cut, async () => {
      const passing = unanswered;
      unanswered = undefined;
      if (passing) await hook({ ...passing, when: "after" });
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    port: (server.address() as net.AddressInfo).port,
    close() {
      server.close();
      for (const cut of cuts) cut();
    },
  };
}

function relay(from: net.Socket, to: net.Socket, cut: () => void, inspect: (chunk: Buffer) => Promise<void>): void {
  from.on("error", () => {});
  const pump = async (): Promise<void> => {
    for await (const chunk of from) {
      await inspect(chunk);
      await new Promise((written) => to.write(chunk, written));
    }
  };
  pump().then(cut, cut);
}

/** Gives the SQL and the parameters of the client's messages that each chunk completes. */
function messageReader(): (chunk: Buffer) => { statement: string; values: string } {
  let pending: Buffer = Buffer.alloc(0);
  // Only the first message has no type byte.
  let typeBytes = 0;
  return (chunk) => {
    const seen = { statement: "", values: "" };
    pending = Buffer.concat([pending, chunk]);
    while (pending.length >= typeBytes + 4) {
      const end = typeBytes + pending.readInt32BE(typeBytes);
      if (pending.length < end) break;
      const type = pending.toString("latin1", 0, typeBytes);
      if (type === "Q") seen.statement = pending.toString("utf8", 5, end - 1);
      if (type === "P") seen.statement = pending.toString("utf8", 5, end).split("\0")[1] ?? "";
      if (type === "B") seen.values = pending.toString("latin1", 5, end);
      pending = pending.subarray(end);
      typeBytes = 1;
    }
    return seen;
  };
}
