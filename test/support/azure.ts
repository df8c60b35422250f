import { randomBytes } from "node:crypto";
import { ContainerClient, StorageSharedKeyCredential } from "@azure/storage-blob";
import { onCleanup } from "./cleanup.js";
import { type AzureAddress, startAzurite } from "./launch/azurite.js";

const CONTAINER = "coldthread-test";

let running: { address: AzureAddress; client: ContainerClient } | undefined;

/** For `beforeAll`: Azurite runs only for the files that need it. */
export async function useAzurite(): Promise<void> {
  const server = await startAzurite();
  onCleanup(() => {
    running = undefined;
    return server.destroy();
  });
  const { url, account, key } = server.address;
  const client = new ContainerClient(`${url}/${CONTAINER}`, new StorageSharedKeyCredential(account, key));
  await client.create();
  running = { address: server.address, client };
}

export function azureEnvironment({ url, account, key }: AzureAddress) {
  return { AZURE_STORAGE_SERVICE_ENDPOINT: url, AZURE_STORAGE_ACCOUNT: account, AZURE_STORAGE_KEY: key };
}

/** A prefix that nobody else uses, in the test container. */
export function azureTarget() {
  if (!running) throw new Error("This test needs beforeAll(useAzurite).");
  const prefix = `test-${randomBytes(8).toString("hex")}`;
  return { ...running, url: `az://${CONTAINER}/${prefix}`, prefix, env: azureEnvironment(running.address) };
}
