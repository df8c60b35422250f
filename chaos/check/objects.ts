import { readFileSync } from "node:fs";
import { readdir, readFile } from "node:fs/promises";
import { join, relative } from "node:path";
import {
  GetObjectCommand,
  ListMultipartUploadsCommand,
  paginateListObjectsV2,
  type S3Client,
} from "@aws-sdk/client-s3";

/** A store as the check reads it: past the proxies, and with none of the product's code. */
export interface Objects {
  read(key: string): Promise<Uint8Array>;
  /** Whatever holds an archive or a part of one, unfinished uploads too. */
  list(): Promise<string[]>;
}

export function bucketObjects(client: S3Client, Bucket: string, Prefix: string): Objects {
  return {
    async read(key) {
      const { Body } = await client.send(new GetObjectCommand({ Bucket, Key: Prefix + key }));
      return (await Body?.transformToByteArray()) ?? new Uint8Array();
    },
    async list() {
      const keys: string[] = [];
      for await (const { Contents = [] } of paginateListObjectsV2({ client }, { Bucket, Prefix })) {
        keys.push(...Contents.map(({ Key }) => `${Key}`));
      }
      const { Uploads = [] } = await client.send(new ListMultipartUploadsCommand({ Bucket, Prefix }));
      keys.push(...Uploads.map(({ Key }) => `${Key} (unfinished)`));
      return keys.filter((key) => key.includes(".tar.zst")).map((key) => key.slice(Prefix.length));
    },
  };
}

export function folderObjects(folder: string): Objects {
  return {
    read: (key) => readFile(join(folder, key)),
    async list() {
      const entries = await readdir(folder, { recursive: true, withFileTypes: true });
      const files = entries.filter((entry) => entry.isFile()).map((file) => join(file.parentPath, file.name));
      return files.filter(startsAsZstd).map((file) => relative(folder, file));
    },
  };
}

/** A temporary file's name does not say what it was to become. */
function startsAsZstd(file: string): boolean {
  return readFileSync(file).toString("hex", 0, 4) === "28b52ffd";
}
