import { once } from "node:events";
import net from "node:net";
import { type Step, TransactionWatch } from "./steps.js";

export interface Passing {
  step: Step;
  /** `before` the server has the statement, or `after` it has answered and before the client hears. */
  when: "before" | "after";
  /** The threads, by number, and the object keys that the transaction has named so far. */
  threads: number[];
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
    relay(client, upstream, cut, (chunk) => {
      const { statement, values } = read(chunk);
      const step = watch.see(statement, values);
      if (!step) return undefined;
      const passing = { step, threads: [...watch.threads], keys: [...watch.keys], cut };
      return hook({ ...passing, when: "before" }).then(() => {
        unanswered = passing;
      });
    });
    relay(upstream, client, cut, () => {
      const passing = unanswered;
      unanswered = undefined;
      return passing && hook({ ...passing, when: "after" });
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

/** Nearly every chunk passes at once, since the round's one process carries all of the product's statements. */
function relay(
  from: net.Socket,
  to: net.Socket,
  cut: () => void,
  hold: (chunk: Buffer) => Promise<unknown> | undefined,
): void {
  from.on("error", () => {}).on("close", () => to.end(cut));
  from.on("data", (chunk) => {
    const held = hold(chunk);
    if (!held) return void to.write(chunk);
    from.pause();
    held.then(() => to.write(chunk, () => from.resume()), cut);
  });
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
