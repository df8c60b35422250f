import { randomBytes } from "node:crypto";
import { mkdtempSync, realpathSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import type { S3Client } from "@aws-sdk/client-s3";
import { onCleanup } from "./cleanup.js";
import { startMoto } from "./launch/moto.js";
import { s3Client } from "./launch/s3.js";
import { type S3Address, s3Environment } from "./launch/s3-address.js";
import { requireServer } from "./servers.js";

export { hasServer } from "./servers.js";

export interface S3Target {
  url: string;
  bucket: string;
  /** With no slash at either end. */
  prefix: string;
  env: Record<string, string>;
  client: S3Client;
}

export type S3Server = "seaweedfs" | "minio" | "moto";

let moto: S3Address | undefined;

/** For `beforeAll`: moto runs only for the files that need it. */
export async function useMoto(): Promise<void> {
  if (moto) return;
  const server = await startMoto();
  moto = server.address;
  onCleanup(() => {
    moto = undefined;
    return server.destroy();
  });
}

/** A prefix that nobody else uses, in the server's test bucket. */
export function s3Target(server: S3Server = "seaweedfs"): S3Target {
  const address = server === "moto" ? moto : requireServer(server);
  if (!address) throw new Error("This test needs beforeAll(useMoto).");
  const { bucket } = address;
  const prefix = `test-${randomBytes(8).toString("hex")}`;
  const client = s3Client(address);
  onCleanup(() => client.destroy());
  return { url: `s3://${bucket}/${prefix}`, bucket, prefix, env: s3Environment(address), client };
}

export function folderTarget(): { url: string; path: string } {
  const path = temporaryFolder();
  return { url: pathToFileURL(path).href, path };
}

/** An empty folder, removed when the test ends. */
export function temporaryFolder(): string {
  const path = realpathSync(mkdtempSync(join(tmpdir(), "coldthread-test-")));
  onCleanup(() => rmSync(path, { recursive: true, force: true }));
  return path;
}
