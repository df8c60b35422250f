import { mkdir, readdir, readFile, rename, rm, stat, utimes, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import {
  DeleteObjectCommand,
  GetObjectCommand,
  ListMultipartUploadsCommand,
  PutObjectCommand,
  paginateListObjectsV2,
  type S3Client,
} from "@aws-sdk/client-s3";

/** A store as the harness reaches it: past the proxies, and with none of the product's code. */
export interface Objects {
  /** Each key, with a text that changes whenever its content does. A folder's temporary files are listed too. */
  list(): Promise<Map<string, string>>;
  unfinishedUploads(): Promise<string[]>;
  /** Makes a folder's temporary files two days old. */
  ageUnfinished?(): Promise<unknown>;
  /** Undefined if it is not there. */
  read(key: string): Promise<Buffer | undefined>;
  write(key: string, bytes: Buffer): Promise<unknown>;
  remove(key: string): Promise<unknown>;
}

export function bucketObjects(client: S3Client, Bucket: string, Prefix: string): Objects {
  const at = (key: string): { Bucket: string; Key: string } => ({ Bucket, Key: Prefix + key });
  return {
    async list() {
      const versions = new Map<string, string>();
      for await (const { Contents = [] } of paginateListObjectsV2({ client }, { Bucket, Prefix })) {
        for (const { Key, ETag } of Contents) versions.set(`${Key}`.slice(Prefix.length), `${ETag}`);
      }
      return versions;
    },
    async unfinishedUploads() {
      const { Uploads = [] } = await client.send(new ListMultipartUploadsCommand({ Bucket, Prefix }));
      return Uploads.map(({ Key }) => `${Key}`.slice(Prefix.length));
    },
    async read(key) {
      const object = await client.send(new GetObjectCommand(at(key))).catch(unlessMissing);
      return object?.Body && Buffer.from(await object.Body.transformToByteArray());
    },
    write: (key, Body) => client.send(new PutObjectCommand({ ...at(key), Body })),
    remove: (key) => client.send(new DeleteObjectCommand(at(key))),
  };
}

export function folderObjects(folder: string): Objects {
  const listUnder = async (path: string): Promise<[string, string][]> => {
    const found = await stat(path).catch(unlessMissing);
    if (!found?.isDirectory()) return found ? [[relative(folder, path), `${found.size} ${found.mtimeMs}`]] : [];
    const names = (await readdir(path).catch(unlessMissing)) ?? [];
    return (await Promise.all(names.map((name) => listUnder(join(path, name))))).flat();
  };
  return {
    list: async () => new Map(await listUnder(folder)),
    unfinishedUploads: async () => [],
    async ageUnfinished() {
      const then = new Date(Date.now() - 48 * 3600_000);
      for (const [key] of await listUnder(join(folder, ".unfinished"))) await utimes(join(folder, key), then, then);
    },
    read: (key) => readFile(join(folder, key)).catch(unlessMissing),
    async write(key, bytes) {
      const draft = `${folder}-${key.replaceAll("/", "-")}`;
      await writeFile(draft, bytes);
      await mkdir(dirname(join(folder, key)), { recursive: true });
      await rename(draft, join(folder, key));
    },
    remove: (key) => rm(join(folder, key), { force: true }),
  };
}

function unlessMissing(error: NodeJS.ErrnoException): undefined {
  if (error.code !== "ENOENT" && error.name !== "NoSuchKey") throw error;
}
