import { readFileSync } from "node:fs";
import { join } from "node:path";
import { DuckDBInstance } from "@duckdb/node-api";
import { onCleanup } from "../support/cleanup.js";
import { filesUnder } from "../support/journal.js";
import { temporaryFolder } from "../support/stores.js";

export const newFolder = () => join(temporaryFolder(), "chats");

/** A DuckDB that has only its built-in extensions, and looks for relative paths in `folder`. */
export async function duckDb(folder = "") {
  const options = { autoinstall_known_extensions: "false", autoload_known_extensions: "false", threads: "1" };
  const instance = await DuckDBInstance.create(":memory:", options);
  const connection = await instance.connect();
  onCleanup(() => {
    connection.closeSync();
    instance.closeSync();
  });
  await connection.run(`set file_search_path = '${folder}'`);
  return async (sql: string) => (await connection.runAndReadAll(sql)).getRowObjectsJS();
}

/** Of a JSON Lines extract. */
export function rowsOf(out: string, table: string) {
  const lines = filesUnder(join(out, table)).flatMap((file) => readFileSync(file, "utf8").split("\n"));
  return lines.filter(Boolean).map((line) => JSON.parse(line));
}

export const idsIn = (out: string) =>
  rowsOf(out, "threads")
    .map((row) => row.thread_id)
    .sort();

export const textsIn = (out: string, threadId: string) =>
  rowsOf(out, "messages").flatMap((row) => (row.thread_id === threadId ? row.text : []));

/** Every file's name and content. */
export const contentOf = (out: string) =>
  Object.fromEntries(filesUnder(out).map((file) => [file.slice(out.length + 1), readFileSync(file, "latin1")]));
