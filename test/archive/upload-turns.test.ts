import { setTimeout as sleep } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { uploadInTurns } from "../../src/archive/upload-turns.js";
import { onCleanup } from "../support/cleanup.js";

test.each([
  { pace: "full", process: "busy", most: 16 },
  { pace: "gentle", process: "busy", most: 1 },
  { pace: "gentle", process: "waiting for the store", most: 16 },
] as const)("at $pace pace, $most uploads overlap while the process is $process", async (row) => {
  const usage = vi.spyOn(process, "cpuUsage").mockReturnValue({ user: row.process === "busy" ? 1e12 : 0, system: 0 });
  onCleanup(() => usage.mockRestore());
  const threads = Array.from({ length: 20 }, (_, at) => at);
  const uploaded: number[] = [];
  let [running, most] = [0, 0];
  await uploadInTurns(threads, row.pace, async (thread) => {
    most = Math.max(most, ++running);
    await vi.waitUntil(() => most >= row.most, { timeout: 30_000, interval: 5 });
    // Long enough for one more to begin, if it may.
    await sleep(15);
    running--;
    uploaded.push(thread);
  });
  expect(most).toBe(row.most);
  expect(uploaded.sort((a, b) => a - b)).toEqual(threads);
});
