// A real graph that serves users while something else is measured.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { onCleanup } from "../test/support/cleanup.js";
import { supportAgent } from "../test/support/conversations.js";
import type { TestDatabase } from "../test/support/postgres.js";
import { temporaryFolder } from "../test/support/stores.js";

export const p95 = (all: number[]): number => all.toSorted((a, b) => a - b)[Math.ceil(0.95 * all.length) - 1];

/** The environment of a sweep that takes every thread but the live agent's. */
export function sparingLiveThreads(env: Record<string, string>): Record<string, string> {
  const file = join(temporaryFolder(), "coldthread.yaml");
  const policy = { finished: "0s", rules: [{ match: { prefix: "live-" }, finished: "14d" }] };
  writeFileSync(file, JSON.stringify({ policy }));
  return { ...env, COLDTHREAD_CONFIG: file };
}

export function liveAgent(db: TestDatabase, prefix = "live") {
  const saver = PostgresSaver.fromConnString(db.ownerUrl);
  onCleanup(() => saver.end());
  const agent = supportAgent(saver);
  let users = 0;

  /** A new user every 50 ms or so, whose approval is then answered. Only the answer is timed. A failed turn throws. */
  async function resumesUntil(enough: (count: number) => boolean): Promise<number[]> {
    const all: number[] = [];
    while (!enough(all.length)) {
      const id = `${prefix}-${users++}`;
      await agent.say(id, "a refund, please");
      const start = performance.now();
      await agent.answer(id, "yes");
      all.push(performance.now() - start);
      await sleep(30);
    }
    return all;
  }

  return {
    resumes: (count: number) => resumesUntil((done) => done === count),

    async beside<T>(work: Promise<T>): Promise<{ result: T; resumes: number[] }> {
      let ended = false;
      const [result, resumes] = await Promise.all([work.finally(() => (ended = true)), resumesUntil(() => ended)]);
      return { result, resumes };
    },

    /** Throws unless every user's conversation is whole. Returns how many there are. */
    async checkConversations(): Promise<number> {
      for (let user = 0; user < users; user++) {
        const said = (await agent.transcript(`${prefix}-${user}`)).join("|");
        if (said !== "a refund, please|Done: a refund, please (approval: yes)")
          throw new Error(`${prefix}-${user}: ${said}`);
      }
      return users;
    },
  };
}
