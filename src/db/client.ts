import pg from "pg";

/**
 * For pools. A pool does not listen to a client that it has lent, so a connection that breaks between two statements
 * would end the process. With this the next statement fails instead.
 */
export class PoolClient extends pg.Client {
  constructor(config?: pg.ClientConfig) {
    super(config);
    this.on("error", () => {});
  }
}
