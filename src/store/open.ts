import { resolve } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { UsageError } from "../base/errors.js";
import type { S3Settings } from "../settings/settings.js";
import { STORE_FORMS } from "../settings/wording.js";
import { type BucketLocation, type FolderLocation, isPortableKey, type Store, type StoreLog } from "./store.js";

/** Opens `s3://bucket/prefix`, `az://container/prefix` or `file:///folder`. Makes no request and creates nothing. */
export async function openStore(
  url: string,
  s3: S3Settings,
  env: NodeJS.ProcessEnv = process.env,
  log?: StoreLog,
): Promise<Store> {
  const location = parseLocation(url);
  // Each SDK is slow to load, so only the kind of store in use is imported.
  if (location.kind === "folder") return new (await import("./folder.js")).FolderStore(location, log);
  if (location.kind === "az") return (await import("./azure.js")).openAzureStore(location, s3, env, log);
  return new (await import("./s3.js")).S3Store(location, s3, env, log);
}

const FORMS = `Set COLDTHREAD_STORE to ${STORE_FORMS}.`;

/** Parsed by hand, because `URL` silently resolves `..` and drops tabs. No error repeats the URL: it may hold a secret. */
export function parseLocation(url: string): BucketLocation | FolderLocation {
  const [, scheme = "", host = "", path = ""] = /^([a-z][a-z0-9+.-]*):\/\/([^/]*)(.*)$/is.exec(url.trim()) ?? [];
  const kind = scheme.toLowerCase();
  if (kind !== "s3" && kind !== "az" && kind !== "file") {
    const hint = kind.startsWith("http") ? `${FORMS} The server's address goes in AWS_ENDPOINT_URL.` : FORMS;
    throw new UsageError("The store is not an s3://, az:// or file:// URL", { hint });
  }
  // A secret key may hold a slash, which ends the host early.
  if (host.includes("@") || (host.includes(":") && path.includes("@"))) {
    throw new UsageError("The store's URL holds credentials", {
      hint: `Remove them, and set ${kind === "az" ? "AZURE_STORAGE_KEY" : "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"}.`,
    });
  }
  if (/[?#\p{Cc}]/u.test(host + path)) {
    throw new UsageError("The store's URL holds a ?, a # or a control character", {
      hint: "Options go under s3: in the settings file. In a name, write ? as %3F and # as %23.",
    });
  }
  return kind === "file" ? folderAt(host, path) : bucketAt(kind, host, decode(path));
}

function bucketAt(kind: BucketLocation["kind"], bucket: string, path: string): BucketLocation {
  if (kind === "az" && !/^(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*$/.test(bucket)) {
    throw new UsageError("The store's URL does not start with a container's name", {
      hint: "Write az://container/prefix. The account's name goes in AZURE_STORAGE_ACCOUNT.",
    });
  }
  if (!/^[a-z0-9][\w.-]{1,253}[a-z0-9]$/i.test(bucket)) {
    throw new UsageError("The store's URL does not start with a bucket's name", {
      hint: "Write s3://bucket/prefix. The server's address goes in AWS_ENDPOINT_URL.",
    });
  }
  const segments = path.split("/").filter(Boolean);
  if (segments.length > 0 && !isPortableKey(segments.join("/"))) {
    throw new UsageError("The store's prefix cannot be part of an object key", {
      hint: "Use short segments other than . and .., with no backslash or control character.",
    });
  }
  const url = [`${kind}://${bucket}`, ...segments.map(encodeURIComponent)].join("/");
  return { kind, url, bucket, prefix: segments.map((segment) => `${segment}/`).join("") };
}

function folderAt(host: string, encodedPath: string): FolderLocation {
  if (!["", "localhost"].includes(host.toLowerCase()) || encodedPath === "") {
    throw new UsageError("The store's folder is not an absolute path", {
      hint: "Write three slashes and the whole path, as in file:///var/lib/coldthread.",
    });
  }
  if (/\p{Cc}/u.test(decode(encodedPath)) || /%2f|\\/i.test(encodedPath)) {
    throw new UsageError("The store's folder holds a backslash, an encoded slash or a control character", {
      hint: FORMS,
    });
  }
  const path = resolve(fileURLToPath(`file://${encodedPath}`));
  return { kind: "folder", url: pathToFileURL(path).href, path };
}

function decode(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch (error) {
    if (!(error instanceof URIError)) throw error;
    throw new UsageError("The store's URL holds a % that encodes nothing", { hint: "Write a percent sign as %25." });
  }
}
