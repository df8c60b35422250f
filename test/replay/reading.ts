import { streamThread } from "../../src/checkpoints/copy-out.js";
import { readLayout } from "../../src/checkpoints/layout.js";
import { Database } from "../../src/db/database.js";
import type { Replay } from "../../src/index.js";
import type { Generation } from "../../src/replay/model.js";
import { createSearcher } from "../../src/replay/search-rows.js";
import { ThreadRows } from "../../src/replay/thread-rows.js";

export function connect(url: string) {
  return new Database({ databaseUrl: url }, { lockTimeout: 5000, statementTimeout: 30_000 }, 2);
}

export async function readRows(
  db: Database,
  schema: string,
  threadId: string,
  generation: Generation = "live",
  rows = new ThreadRows(),
) {
  await db.transaction(async (tx) => {
    const layout = await readLayout(tx, schema);
    for await (const { table, rows: batch } of streamThread(tx, layout, threadId)) {
      for (const row of batch) rows.add(generation, table, layout.tables[table], row);
    }
  });
  return rows;
}

/** The state at every step, from the steps' changes alone, as a console would work it out. */
export function statesFromChanges({ steps }: Replay) {
  const states = new Map();
  const expand = (value) => {
    const repeated = ({ step, channel }) => stateAt(step)[channel];
    if (value?.$type === "repeat") return repeated(value);
    if (Array.isArray(value) && value[0]?.$type === "repeat")
      return [...repeated(value[0]).slice(0, value[0].count), ...value.slice(1)];
    if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
    return Object.fromEntries(Object.entries(value).map(([key, part]) => [key, expand(part)]));
  };
  const stateAt = (number) => {
    if (number === null) return {};
    if (!states.has(number))
      states.set(number, applyChanges(stateAt(steps[number - 1].previous), steps[number - 1].changes, expand));
    return states.get(number);
  };
  return steps.map((step) => stateAt(step.number));
}

export function applyChanges(before, changes, expand = (value) => value) {
  const copy = (value) => JSON.parse(JSON.stringify(value));
  const state = copy(before);
  for (const change of changes) {
    const holder = change.path.slice(0, -1).reduce((value, key) => value[key], state);
    const key = change.path.at(-1);
    if (change.op === "remove") delete holder[key];
    else if (change.op === "append") holder[key] += change.text;
    else if (change.op === "splice") holder[key].splice(change.index, change.removed.length, ...change.added);
    else
      Object.defineProperty(holder, key, {
        value: copy(expand(change.after)),
        enumerable: true,
        writable: true,
        configurable: true,
      });
  }
  return state;
}

export const searchRows = (rows, text: string, options = {}) => createSearcher({ text }, options)(rows);
