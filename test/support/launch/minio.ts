import { join } from "node:path";
import type { Program } from "../../../scripts/installers/programs.js";
import { ensureProgram } from "../../../scripts/installers/programs.js";
import { privateFolder } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { probeS3 } from "./s3.js";
import { newS3Address, type S3Address } from "./s3-address.js";
import { ServerProcess } from "./server-process.js";

export const MINIO: Program = {
  name: "MinIO",
  executables: ["minio"],
  variable: "SANDBOX_MINIO_BIN",
  conda: "minio-server",
  brew: "minio",
};

export async function startMinio(): Promise<ServerProcess & { address: S3Address }> {
  const program = await ensureProgram(MINIO);
  const address = newS3Address(await freePort());
  const folder = privateFolder("minio");
  const server = new ServerProcess({
    name: MINIO.name,
    program,
    args: ["server", "--quiet", "--address", `${LOOPBACK}:${address.port}`, join(folder, "data")],
    env: {
      MINIO_ROOT_USER: address.accessKeyId,
      MINIO_ROOT_PASSWORD: address.secretAccessKey,
      MINIO_BROWSER: "off",
      MINIO_UPDATE: "off",
      MINIO_CALLHOME_ENABLE: "off",
    },
    folder,
    probe: () => probeS3(address, 1),
  });
  return Object.assign(await server.launch(), { address });
}
