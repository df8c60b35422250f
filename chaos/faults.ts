import { setTimeout as sleep } from "node:timers/promises";
import { archive, restore } from "../src/index.js";
import { withRedis } from "../test/support/launch/redis.js";
import type { Fault as Spoiling } from "../test/support/store-proxy.js";
import type { Moment } from "./actor.js";
import { deleteFromOutside } from "./check/ledger.js";
import type { Crew } from "./crew.js";
import type { Random } from "./random.js";
import type { World } from "./site.js";
import { JOB_LOCK } from "./site.js";
import type { Step } from "./steps.js";
import { eventually, within } from "./waiting.js";

/** The process is held at its step until the strike is over, or calls `release`. */
export interface Strike extends Moment {
  crew: Crew;
  random: Random;
  release(): void;
  /** Tells of every later step of every process, until the strike is over. */
  follow(listener: (moment: Moment) => void): void;
}

export interface Fault {
  kind: string;
  /** Where it strikes, or how. */
  variant: string;
  step: Step;
  when: Moment["when"];
  /** How often it comes up in a round; 1 by default. */
  weight?: number;
  /** It costs the product little more than a retry. */
  light?: boolean;
  /** Only one strike of a name runs at a time. */
  alone?: string;
  /** No other fault strikes its site meanwhile, which would blur what it did. */
  undisturbed?: boolean;
  suits?(moment: Moment, crew: Crew): boolean;
  /** Brings about a step that does not happen by itself. */
  provoke?(crews: Crew[]): Promise<void>;
  /** Whether it hit anything. */
  strike(strike: Strike): Promise<boolean>;
}

type Point = `${Moment["when"]} ${Step}`;
type Effect = Omit<Fault, "variant" | "step" | "when">;

/** Long enough for the queue to notice that the lock has lapsed. */
const PAST_THE_LOCK = 1.5 * JOB_LOCK;
const PATIENCE = 8000;

function at(points: Point[], effect: Effect): Fault[] {
  return points.map((point) => {
    const when = point.startsWith("before") ? "before" : "after";
    return { ...effect, variant: point, when, step: point.slice(when.length + 1) as Step };
  });
}

function during(steps: Step[], effect: Effect): Fault[] {
  return steps.map((step) => ({ ...effect, variant: `during ${step}`, when: "before", step }));
}

const KILL: Effect = {
  kind: "SIGKILL",
  strike: ({ actor, cut }) => actor.kill().finally(cut),
};

/** The request goes on without its sender, so an upload still lands. */
const KILL_IN_FLIGHT: Effect = { ...KILL, strike: ({ actor }) => actor.kill() };

const kills = [
  ...at(["after intent", "after snapshot", "before upload", "before thread locks", "after delete"], KILL),
  ...at(["before COMMIT", "after COMMIT", "after settling", "before clean-up"], KILL),
  ...at(["after restore", "before restore's COMMIT", "after restore's COMMIT"], KILL),
  ...during(["upload", "read-back", "download"], KILL_IN_FLIGHT),
  // No proxy sees the steps of a folder store.
  ...during(["snapshot"], {
    ...KILL,
    suits: ({ actor }) => actor.site.name === "folder",
    async strike({ actor, random, release }) {
      release();
      await sleep(random.below(40));
      return actor.kill();
    },
  }).map((fault) => ({ ...fault, variant: "up to 40 ms into packing for a folder" })),
];

/** Costly, so it is not part of every round. */
export const LARGE_UPLOAD_FAULTS = during(["upload of a part"], {
  ...KILL_IN_FLIGHT,
  provoke: async (crews) => crews.find(({ site }) => site.name === "bucket")?.conversations.startLargeThread(),
});

async function whileFrozen({ actor, release }: Strike, meanwhile: () => Promise<boolean>): Promise<boolean> {
  const { pid } = actor;
  if (!actor.signal("SIGSTOP")) return false;
  release();
  const [hit] = await Promise.all([meanwhile().catch(() => false), sleep(PAST_THE_LOCK)]);
  return actor.pid === pid && actor.signal("SIGCONT") && hit;
}

const FREEZE: Pick<Fault, "alone" | "suits"> = {
  alone: "freeze",
  suits: ({ actor }, { actors }) => actor.ready && actors.some((other) => other !== actor && other.ready),
};

/** Whether another process archives one of the threads: the worker that takes the job over, or failing that this one. */
async function overtaken({ crew: { site, conversations }, threads }: Strike): Promise<boolean> {
  const archivals = async (): Promise<string[]> => {
    const { rows } = await site.admin.query<{ archival: string }>(
      `select thread_id || epoch as archival from coldthread.threads where thread_id = any($1) and status <> 'live'`,
      [threads],
    );
    return rows.map(({ archival }) => archival);
  };
  // What the frozen process had already sent must not pass for another's work.
  await sleep(JOB_LOCK / 4);
  const before = await archivals();
  const moved = async (): Promise<boolean> => (await archivals()).some((archival) => !before.includes(archival));
  if (await eventually(moved, 2 * JOB_LOCK, 150)) return true;
  const schemas = [conversations.threads.get(threads[0] ?? "")?.schema ?? "public"];
  // Another sweep may have taken them before the first look.
  const sweep = restore(site.context, { schema: schemas[0], threadIds: threads }).then(() =>
    archive(site.context, { schemas, threadIds: threads, olderThan: 0, include: "all" }),
  );
  const archivedSome = sweep.then(
    ({ archived }) => archived > 0,
    () => false,
  );
  // The frozen worker may hold a lock that this sweep waits for. The strike is then a miss, and is tried again.
  return (await within(archivedSome, 4 * JOB_LOCK)) && archivedSome;
}

const freezes = [
  ...at(["after snapshot", "before thread locks"], {
    ...FREEZE,
    kind: "Worker frozen past its job lock, woken after another process archived the thread",
    strike: (strike) => whileFrozen(strike, () => overtaken(strike)),
  }),
  ...at(["after delete"], {
    ...FREEZE,
    kind: "Worker frozen past its job lock, holding row locks",
    strike: (strike) => whileFrozen(strike, async () => true),
  }),
];

const connections = [
  ...at(
    [
      ...(["after intent", "after snapshot", "after delete", "before COMMIT", "after COMMIT"] as const),
      ...(["before settling", "after restore", "before restore's COMMIT", "after restore's COMMIT"] as const),
    ],
    {
      kind: "Postgres connection dropped",
      weight: 3,
      async strike({ cut }) {
        cut();
        return true;
      },
    },
  ),
  ...at(["before COMMIT"], {
    kind: "Every Postgres connection of coldthread terminated",
    async strike({ crew: { site } }) {
      const { rows } = await site.admin.query(`select pg_terminate_backend(pid) as ended from pg_stat_activity
        where datname = current_database() and application_name like 'coldthread%'`);
      return rows.some(({ ended }) => ended);
    },
  }),
];

function restart(kind: string, name: "postgres" | "redis", end: (world: World) => Promise<void>): Effect {
  return {
    kind,
    alone: name,
    suits: ({ actor }) => name === "postgres" || (actor.site.name === "bucket" && actor.role === "worker"),
    async strike({ crew, release }) {
      const { world } = crew.site;
      // The statement and the end of the server race.
      release();
      await end(world);
      await world[name].start();
      return true;
    },
  };
}

const restarts = [
  ...during(
    ["COMMIT"],
    restart("Postgres crashed and restarted", "postgres", ({ postgres }) => postgres.kill()),
  ),
  ...during(
    ["restore"],
    restart("Postgres shut down and restarted", "postgres", ({ postgres }) => postgres.stop()),
  ),
  ...during(
    ["COMMIT"],
    restart("Redis killed and restarted", "redis", ({ redis }) => redis.kill()),
  ),
  ...during(
    ["snapshot"],
    restart("Redis restarted without its data", "redis", async ({ redis }) => {
      await withRedis(redis.url, (client) => client.flushall());
      await redis.kill();
    }),
  ),
];

function store(kind: string, steps: Step[], how: Spoiling, weight = 3): Fault[] {
  return during(steps, {
    kind: `Store ${kind}`,
    weight,
    light: true,
    async strike({ spoil }) {
      spoil(how);
      return true;
    },
  });
}

const stores = [
  ...store("answered 500", ["upload", "read-back"], { answer: { status: 500 } }),
  ...store("answered 500", ["clean-up"], { answer: { status: 500 } }, 1),
  ...store("answered 503", ["upload", "download"], { answer: { status: 503 } }),
  ...store("answered 409", ["upload"], { answer: { status: 409 } }),
  ...store("stalled", ["upload"], { stall: true }, 1),
  ...store("stalled", ["read-back", "download"], { stallAfter: 100 }, 1),
  ...store("cut a body short", ["read-back", "download"], { cutAfter: 100 }),
  ...store("corrupted a body", ["upload"], { corrupt: "request" }),
  ...store("corrupted a body", ["read-back", "download"], { corrupt: "response" }),
  ...store("acknowledged a PUT and dropped it", ["upload"], { drop: true }, 6),
  ...store("took a PUT and lost its answer", ["upload"], { reset: "after" }),
  ...during(["upload"], {
    kind: "Store answered 503 to every retry",
    async strike({ actor, keys, spoil }) {
      spoil({ answer: { status: 503 } });
      for (const key of keys) actor.unavailable.add(key);
      return true;
    },
  }),
];

function fullDisk({ disk }: World): Fault[] {
  return at(disk.method ? ["after intent"] : [], {
    kind: `Disk full under a folder store (${disk.method})`,
    alone: "postgres",
    undisturbed: true,
    suits: ({ actor }) => actor.site.name === "folder",
    async strike({ crew: { actors }, keys: [key = ""], release, follow }) {
      // A batch whose files could not be written gives its keys up without ever starting on its commit.
      let next: Step | undefined;
      follow(({ step, keys }) => {
        if (keys.includes(key) && (step === "intent check" || step === "settling")) next ??= step;
      });
      const free = disk.fill(actors.flatMap(({ pid }) => pid ?? []));
      release();
      await eventually(() => next !== undefined, PATIENCE).finally(free);
      return next === "settling";
    },
  });
}

const deletions = at(["after snapshot", "before thread locks", "after restore's COMMIT"], {
  kind: "Thread deleted from outside",
  suits: ({ threads }) => threads.length > 0,
  async strike({ crew, threads, random }) {
    const thread = crew.conversations.threads.get(random.pick(threads));
    if (!thread) return false;
    Object.assign(thread, { deleted: true, disturbed: true });
    return (await deleteFromOutside(crew.site.admin, thread.schema, thread.id)) > 0;
  },
});

export function everyFault(world: World): Fault[] {
  return [...kills, ...freezes, ...connections, ...restarts, ...stores, ...fullDisk(world), ...deletions];
}
