import { expect, test } from "vitest";
import { ReplicaLag } from "../../src/sweep/pace.js";

/** Returns the function that takes one look, in seconds, and gives the lag for which the sweep must wait. */
function watchingReplica() {
  const lag = new ReplicaLag(30_000, () => {});
  return (now: number, reached: number, written: number, reported = 0) => {
    const replica = { id: "1", name: "r", lag: 1000 * reported, reached: BigInt(reached), written: BigInt(written) };
    return (lag.tooSlow([replica], 1000 * now)?.lag ?? 0) / 1000;
  };
}

test("lag grows while a replica is silent, and ends once it has caught up", () => {
  const at = watchingReplica();
  expect([at(0, 10, 20), at(1, 10, 30), at(35, 10, 30, 4), at(36, 20, 30)]).toEqual([0, 0, 35, 35]);
  expect([at(37, 30, 30, 90), at(38, 30, 40), at(39, 30, 40, 70)]).toEqual([0, 0, 70]);
});

test("a slow replica holds the sweep for as long as it keeps moving", () => {
  const at = watchingReplica();
  expect([at(0, 1, 99), at(40, 2, 99), at(80, 3, 99), at(120, 4, 99), at(160, 99, 99)]).toEqual([0, 40, 80, 120, 0]);
});

test("a delayed replica holds the sweep only for what is added to its delay", () => {
  const at = watchingReplica();
  expect([at(0, 1, 99, 600), at(20, 2, 99, 601), at(60, 3, 99, 635), at(70, 9, 99, 600)]).toEqual([0, 0, 635, 0]);
  // Once it has caught up, it has no lag of its own left.
  expect([at(80, 99, 99), at(81, 99, 200), at(120, 100, 200)]).toEqual([0, 0, 39]);
});

test("a delayed replica that had nothing to replay holds the sweep only until it shows a standstill", () => {
  const at = watchingReplica();
  expect([at(0, 1, 1), at(100, 1, 9), at(140, 1, 20), at(150, 1, 20), at(700, 1, 90)]).toEqual([0, 0, 40, 0, 0]);
  expect(at(710, 5, 99)).toBe(0);
});
