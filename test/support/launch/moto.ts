import { privateFolder } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { requireTool } from "../tools.js";
import { probeS3 } from "./s3.js";
import { newS3Address, type S3Address } from "./s3-address.js";
import { ServerProcess } from "./server-process.js";

/** Another reading of AWS. It checks no signature, and finishes a thaw at once. */
export async function startMoto(): Promise<ServerProcess & { address: S3Address }> {
  const address = newS3Address(await freePort());
  const server = new ServerProcess({
    name: "moto",
    program: requireTool("moto"),
    args: ["--host", LOOPBACK, "--port", `${address.port}`],
    env: { AWS_EC2_METADATA_DISABLED: "true" },
    folder: privateFolder("moto"),
    probe: () => probeS3(address, 0),
  });
  return Object.assign(await server.launch(), { address });
}
