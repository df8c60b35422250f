import type { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import type pg from "pg";
import copyStreams from "pg-copy-streams";
import QueryStream from "pg-query-stream";
import type { CopyMessages } from "./copy-messages.js";
import { explain } from "./postgres-errors.js";
import type { Sql } from "./sql.js";

/** One open transaction. Its connection must not be used again once `reusable` is false. */
export class Transaction implements Sql {
  reusable = true;
  onJournalled: (() => void) | undefined;

  constructor(
    private readonly client: pg.PoolClient,
    private readonly server: string,
    /** Aborts when the connection is lost, which a stream in progress would not notice. */
    private readonly lost: AbortSignal,
  ) {}

  async query<Row = Record<string, unknown>>(text: string, values?: unknown[]): Promise<Row[]> {
    try {
      return (await this.client.query(text, values)).rows;
    } catch (error) {
      throw explain(this.lost.reason ?? error, this.server);
    }
  }

  /** Reads a result through a cursor. */
  stream<Row>(text: string, values: unknown[]): AsyncGenerator<Row> {
    return this.read(() => this.client.query(new QueryStream(text, values, { batchSize: 1000 })));
  }

  /** The result of a query as one binary `COPY` file, in chunks. `messages` is always at least as far as they are. */
  async *copyOut(select: string, messages?: CopyMessages): AsyncGenerator<Buffer> {
    // A byte stream would copy its waiting chunks into one at each read.
    const copy = copyStreams.to(`copy (${select}) to stdout (format binary)`, { objectMode: true });
    let socket: Readable | undefined;
    const follow = (chunk: Buffer): void => messages?.add(chunk);
    const submit = copy.submit.bind(copy);
    // Only after the copy has taken the socket over from the driver: it expects to find no other listener.
    copy.submit = (connection): void => {
      submit(connection);
      if (messages) socket = connection.stream.on("data", follow);
    };
    try {
      yield* this.read<Buffer>(() => this.client.query(copy));
    } finally {
      socket?.off("data", follow);
    }
  }

  /** Loads one binary `COPY` file into `table (columns)`, and returns the number of rows. */
  async copyIn(target: string, file: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<number> {
    this.reusable = false;
    const sink = this.client.query(copyStreams.from(`copy ${target} from stdin (format binary)`));
    try {
      await pipeline(file, sink, { signal: this.lost });
    } catch (error) {
      throw explain(this.lost.reason ?? error, this.server);
    }
    this.reusable = true;
    return sink.rowCount;
  }

  private async *read<Item>(open: () => Readable): AsyncGenerator<Item> {
    this.reusable = false;
    const stream = open();
    const fail = (): void => void stream.emit("error", this.lost.reason);
    stream.on("error", () => {});
    this.lost.addEventListener("abort", fail);
    try {
      this.lost.throwIfAborted();
      yield* stream;
      this.reusable = true;
    } catch (error) {
      throw explain(this.lost.reason ?? error, this.server);
    } finally {
      this.lost.removeEventListener("abort", fail);
    }
  }
}
