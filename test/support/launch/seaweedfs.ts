import { join } from "node:path";
import type { Program } from "../../../scripts/installers/programs.js";
import { ensureProgram } from "../../../scripts/installers/programs.js";
import { privateFolder, writePrivateFile } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { probeS3 } from "./s3.js";
import { newS3Address, type S3Address } from "./s3-address.js";
import { ServerProcess } from "./server-process.js";

export const SEAWEEDFS: Program = {
  name: "SeaweedFS",
  executables: ["weed"],
  variable: "SANDBOX_SEAWEEDFS_BIN",
  conda: "seaweedfs",
  brew: "seaweedfs",
};

export async function startSeaweedfs(): Promise<ServerProcess & { address: S3Address }> {
  const program = await ensureProgram(SEAWEEDFS);
  const address = newS3Address(await freePort());
  const ports: string[] = [];
  const strays: string[] = [];
  for (const part of ["master", "volume", "filer", "s3"]) {
    const grpc = await freePort();
    ports.push(`-${part}.port=${part === "s3" ? address.port : await freePort()}`, `-${part}.port.grpc=${grpc}`);
    strays.push(`/tmp/seaweedfs-${part}-grpc-${grpc}.sock`);
  }
  const folder = privateFolder("seaweedfs");
  const args = [
    "-logtostderr",
    "server",
    `-dir=${folder}`,
    // By default it binds outward and reports home.
    `-ip=${LOOPBACK}`,
    `-ip.bind=${LOOPBACK}`,
    "-master.telemetry=false",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=1024",
    // Every bucket takes volumes of its own, and some tests make buckets.
    "-volume.max=1000",
    "-volume.minFreeSpace=100MiB",
    "-volume.preStopSeconds=0",
    "-s3",
    `-s3.config=${writePrivateFile(join(folder, "s3.json"), identities(address))}`,
    "-s3.port.iceberg=0",
    `-s3.localSocket=${join(folder, "s3.sock")}`,
    `-filer.localSocket=${join(folder, "filer.sock")}`,
    ...ports,
  ];
  // It takes single objects some time before it takes a burst of them.
  const probe = () => probeS3(address, 100);
  const server = new ServerProcess({ name: SEAWEEDFS.name, program, args, folder, strays, probe });
  return Object.assign(await server.launch(), { address });
}

function identities({ accessKeyId, secretAccessKey }: S3Address): string {
  const credentials = [{ accessKey: accessKeyId, secretKey: secretAccessKey }];
  const actions = ["Admin", "Read", "Write", "List", "Tagging"];
  return JSON.stringify({ identities: [{ name: "test", credentials, actions }] });
}
