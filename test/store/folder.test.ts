import { existsSync, readdirSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, expect, it, vi } from "vitest";
import { RefusedError, UnavailableError, UsageError } from "../../src/base/errors.js";
import { Directories } from "../../src/store/folder-disk.js";
import { putBytes } from "../../src/store/store.js";
import { folderTarget } from "../support/stores.js";
import { keys, MIB, noise, open, read } from "./helpers.js";

/** The real file system, with a record of the calls that matter and a way to fail them. */
const disk = vi.hoisted(() => ({ calls: [] as string[], failing: {} as Record<string, string>, open: 0 }));

vi.mock("node:fs/promises", async (original) => {
  const fs = await original<typeof import("node:fs/promises")>();
  const note = (call: string, path: string) => {
    disk.calls.push(`${call} ${path}`);
    if (disk.failing[call]) throw Object.assign(new Error("injected"), { code: disk.failing[call] });
  };
  return {
    ...fs,
    async link(from: string, to: string) {
      note("link", to);
      await fs.link(from, to);
    },
    async open(path: string, flags: string, mode?: number) {
      const file = await fs.open(path, flags, mode);
      disk.open++;
      (file as unknown as NodeJS.EventEmitter).once("close", () => disk.open--);
      for (const call of ["sync", "writeFile"] as const) {
        const real = file[call].bind(file);
        file[call] = async (data?: Uint8Array) => {
          note(call, path);
          await real(data as Uint8Array);
        };
      }
      return file;
    },
  };
});

beforeEach(() => {
  Object.assign(disk, { calls: [], failing: {}, open: 0 });
});

const hello = Buffer.from("hello");
const files = (path: string) => readdirSync(path, { recursive: true, withFileTypes: true }).filter((e) => e.isFile());

it("creates its root on the first write, for this user alone", async () => {
  const { url, path } = folderTarget();
  const store = await open({ url: `${url}/new/root` });
  expect(await read(store, "a/b")).toBeNull();
  expect(await keys(store)).toEqual([]);
  await store.remove("a/b");
  expect(existsSync(join(path, "new"))).toBe(false);
  await putBytes(store, "a/b", hello);
  const modes = ["new/root", "new/root/a", "new/root/a/b"].map((name) => statSync(join(path, name)).mode & 0o777);
  expect(modes).toEqual([0o700, 0o700, 0o600]);
  expect(files(path)).toHaveLength(1);
});

it("syncs the file before naming it, and every directory on the way to it", async () => {
  const { url, path } = folderTarget();
  await putBytes(await open({ url: `${url}/root` }), "a/b/c", hello);
  const named = disk.calls.indexOf(`link ${path}/root/a/b/c`);
  expect(disk.calls.slice(0, named)).toContainEqual(expect.stringMatching(/^sync .*\.unfinished\/./));
  expect(disk.calls.slice(named)).toContain(`sync ${path}/root/a/b`);
  for (const parent of ["", "/root", "/root/a"]) expect(disk.calls).toContain(`sync ${path}${parent}`);
});

it("shares a directory sync, but never one that began too early", async () => {
  const { path } = folderTarget();
  const directories = new Directories(path);
  await Promise.all(Array.from({ length: 20 }, () => directories.sync(path)));
  expect(disk.calls).toEqual([`sync ${path}`, `sync ${path}`]);
});

it.each([{}, { link: "EPERM" }])("never replaces an object (failing: %j)", async (failing) => {
  const target = folderTarget();
  const store = await open(target);
  Object.assign(disk.failing, failing);
  await putBytes(store, "k", hello);
  await expect(putBytes(store, "k", Buffer.from("other"))).rejects.toThrow(RefusedError);
  expect(await read(store, "k")).toEqual(hello);
  expect(files(target.path)).toHaveLength(1);
});

it.each(["writeFile", "sync", "link"])("leaves nothing when the disk is full at %s", async (call) => {
  const target = folderTarget();
  const store = await open(target);
  const upload = store.upload("k");
  await upload.write(hello);
  disk.failing[call] = "ENOSPC";
  const finishing = upload.write(hello).then(() => upload.finish());
  await expect(finishing).rejects.toMatchObject({ retryable: true, message: expect.stringContaining("No room") });
  disk.failing = {};
  await expect(upload.finish()).rejects.toThrow(UnavailableError);
  expect(files(target.path)).toEqual([]);
  expect(await read(store, await putBytes(store, "k", hello))).toEqual(hello);
});

it("never returns a file that shrank as if it were whole", async () => {
  const target = folderTarget();
  const store = await open(target);
  const download = await store.download(await putBytes(store, "k", noise(MIB)));
  truncateSync(join(target.path, "k"), 10);
  const chunks = download?.body[Symbol.asyncIterator]();
  await chunks?.next();
  await expect(chunks?.next()).rejects.toThrow(UnavailableError);
});

it("closes a file that is returned unread", async () => {
  const store = await open(folderTarget());
  const download = await store.download(await putBytes(store, "k", hello));
  expect(disk.open).toBe(1);
  await download?.body[Symbol.asyncIterator]().return?.();
  expect(disk.open).toBe(0);
});

it("lists in the order of UTF-8 bytes", async () => {
  const store = await open(folderTarget());
  const sorted = ["a-b", "a.b/c", "a/b", "a0", "\uff5e", "🙂"];
  await Promise.all(sorted.map((key) => putBytes(store, key, hello)));
  expect(await keys(store)).toEqual(sorted);
});

it("does not take a file for an empty store", async () => {
  const { url, path } = folderTarget();
  writeFileSync(join(path, "file"), "");
  const store = await open({ url: `${url}/file` });
  for (const call of [() => read(store, "k"), () => keys(store), () => putBytes(store, "k", hello)]) {
    await expect(call()).rejects.toThrow(UsageError);
  }
});
