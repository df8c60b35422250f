import type { S3Settings } from "../settings/settings.js";
import { FolderStore } from "./folder/folder-store.js";
import { parseLocation } from "./location.js";
import type { Store } from "./store.js";

/** Opens `s3://bucket/prefix`, `az://container/prefix` or `file:///folder`. Makes no request and creates nothing. */
export async function openStore(url: string, s3: S3Settings, env: NodeJS.ProcessEnv = process.env): Promise<Store> {
  const location = parseLocation(url);
  if (location.kind === "folder") return new FolderStore(location);
  // Each SDK is slow to load, so only those who use it pay for it.
  if (location.kind === "az") return (await import("./azure/azure-store.js")).openAzureStore(location, s3, env);
  const { S3Store } = await import("./s3/s3-store.js");
  return new S3Store(location, s3, env);
}
