import { removeAll, type ServerSpec, ThrowawayServer } from "../../../src/cli/demo/throwaway-server.js";

interface TestServerSpec extends ServerSpec {
  stopSignal?: NodeJS.Signals;
  /** Files that it makes outside its folder, to be removed as well. */
  strays?: string[];
}

/** A server that a test can stop and start again. It keeps its port and its data. */
export class ServerProcess extends ThrowawayServer {
  constructor(private readonly testSpec: TestServerSpec) {
    super(testSpec);
  }

  /** Shuts down in good order. */
  stop(): Promise<void> {
    return this.end(this.testSpec.stopSignal ?? "SIGTERM");
  }

  async restart(): Promise<void> {
    await this.stop();
    await this.start();
  }

  protected override destroyNow(): void {
    super.destroyNow();
    for (const path of this.testSpec.strays ?? []) removeAll(path);
  }
}
