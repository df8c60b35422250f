import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { privateFolder } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { requireTool } from "../tools.js";
import { ServerProcess } from "./server-process.js";

export interface AzureAddress {
  /** The account's endpoint. */
  url: string;
  account: string;
  key: string;
}

/** With `tls`, it also takes Entra's tokens, of which it checks the claims but not the signature. */
export async function startAzurite(tls?: {
  cert: string;
  key: string;
}): Promise<ServerProcess & { address: AzureAddress }> {
  const port = await freePort();
  const [account, key] = ["coldthread", randomBytes(32).toString("base64")];
  const server = new ServerProcess({
    name: "Azurite",
    program: process.execPath,
    args: [
      join(dirname(requireTool("azurite")), "azurite-blob"),
      // By default it reports home. The SDK's version of the API is newer than the last Azurite for Node 20.
      ...["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence", "--silent"],
      ...["--blobHost", LOOPBACK, "--blobPort", `${port}`],
      ...(tls ? ["--oauth", "basic", "--cert", tls.cert, "--key", tls.key] : []),
    ],
    env: { AZURITE_ACCOUNTS: `${account}:${key}` },
    folder: privateFolder("azurite"),
    async probe() {
      const socket = connect(port, LOOPBACK);
      await once(socket, "connect").finally(() => socket.destroy());
    },
  });
  const url = `${tls ? "https" : "http"}://${LOOPBACK}:${port}/${account}`;
  return Object.assign(await server.launch(), { address: { url, account, key } });
}
