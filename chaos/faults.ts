import { setTimeout as sleep } from "node:timers/promises";
import { withRedis } from "../test/support/launch/redis.js";
import type { Fault as Spoiling } from "../test/support/store-proxy.js";
import type { Fault, Strike } from "./director.js";
import { cloneActs, failOver, putStoreBack, restartPooler } from "./disasters.js";
import { JOB_LOCK, type Site } from "./site.js";
import type { Step } from "./steps.js";
import { eventually, within } from "./waiting.js";

type Point = `${Fault["when"] | "during"} ${Step}`;
type Effect = Omit<Fault, "variant" | "step" | "when">;

/** Long enough for the queue to notice that the lock has lapsed. */
const PAST_THE_LOCK = 1.5 * JOB_LOCK;
const PATIENCE = 4000;

const ARCHIVING: Point[] = ["after intent", "after snapshot", "after delete", "before COMMIT", "after COMMIT"];
const RESTORING: Point[] = ["after restore", "before restore's COMMIT", "after restore's COMMIT"];
const DESTROYING = (["deletion", "erasure", "expiry", "hold"] as const).flatMap((what): Point[] => [
  `before ${what}'s COMMIT`,
  `after ${what}'s COMMIT`,
]);
const RECORDS: Step[] = ["journal copy", "claim", "hold's object", "erasure's object", "forgotten mark"];

function at(points: Point[], effect: Effect): Fault[] {
  return points.map((point) => ({
    ...effect,
    variant: point,
    when: point.startsWith("after") ? "after" : "before",
    step: point.slice(point.indexOf(" ") + 1) as Step,
    ...(point.endsWith("expiry's COMMIT") && { provoke: ({ operators }, isWanted) => operators.expireWhile(isWanted) }),
  }));
}

function during(steps: Step[], effect: Effect): Fault[] {
  return at(
    steps.map((step): Point => `during ${step}`),
    effect,
  );
}

const KILL: Effect = {
  kind: "SIGKILL",
  weight: 0.5,
  costly: true,
  suits: ({ actor }) => actor.pid !== undefined,
  strike: ({ actor, cut }) => actor.kill().finally(cut),
};

/** The request goes on without its sender, so an upload still lands. */
const KILL_IN_FLIGHT: Effect = { ...KILL, weight: 0.4, strike: ({ actor }) => actor.kill() };

function kills({ store }: Site): Fault[] {
  const anywhere = [
    ...at([...ARCHIVING, ...RESTORING, "before thread locks", "after settling"], KILL),
    ...at(DESTROYING, { ...KILL, weight: 0.3 }),
    ...at(["after any statement"], { ...KILL, weight: 1 }),
  ];
  if (store === "bucket") {
    return [
      ...anywhere,
      ...at(["before upload", "before clean-up"], { ...KILL, weight: 0.5 }),
      ...during(["upload", "read-back", "download", ...RECORDS], KILL_IN_FLIGHT),
      ...during(["upload of a part"], { ...KILL_IN_FLIGHT, provoke: ({ users }) => users.startLargeThread() }),
    ];
  }
  // No proxy sees the steps of a folder store.
  const soonAfter = (variant: string, point: Point): Fault[] =>
    at([point], {
      ...KILL,
      async strike({ actor, random, release }) {
        release();
        await sleep(random.below(40));
        return actor.kill();
      },
    }).map((fault) => ({ ...fault, variant }));
  return [
    ...anywhere,
    ...soonAfter("up to 40 ms into packing for a folder", "during snapshot"),
    ...soonAfter("up to 40 ms into erasing from a folder", "after erasure's COMMIT"),
  ];
}

async function whileFrozen({ actor, release }: Strike, meanwhile: () => Promise<boolean>): Promise<boolean> {
  const { pid } = actor;
  if (!actor.signal("SIGSTOP")) return false;
  release();
  const [hit] = await Promise.all([meanwhile().catch(() => false), sleep(PAST_THE_LOCK)]);
  return actor.pid === pid && actor.signal("SIGCONT") && hit;
}

const FREEZE: Pick<Fault, "alone" | "suits" | "weight" | "costly"> = {
  ...{ alone: "freeze", weight: 1, costly: true },
  suits: ({ actor }, { actors }) =>
    actor.role === "worker" && actors.every(({ role, ready }) => role !== "worker" || ready),
};

/** Whether another process archives one of the threads that the frozen one has read. */
async function overtaken({ crew: { site, users }, threads }: Strike): Promise<boolean> {
  const { product, context } = site;
  const threadIds = threads.flatMap((number) => users.chats[number]?.id ?? []);
  // What the frozen process had already sent must not pass for another's work.
  await sleep(JOB_LOCK / 4);
  // Another sweep may have taken them already.
  const archivedSome = product
    .restore(context, { threadIds })
    .then(() => product.archive(context, { threadIds, olderThan: 0, include: "all" }))
    .then(
      ({ archived }) => archived > 0,
      () => false,
    );
  // The frozen worker may hold a lock that this sweep waits for. The strike is then a miss.
  return (await within(archivedSome, 2 * JOB_LOCK)) && archivedSome;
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

const DROP: Effect = {
  kind: "Postgres connection dropped",
  weight: 4,
  async strike({ cut }) {
    cut();
    return true;
  },
};

const connections = [
  ...at([...ARCHIVING, ...RESTORING, "before settling"], DROP),
  ...at(DESTROYING, { ...DROP, weight: 1.5 }),
  ...at(["before any statement", "after any statement"], { ...DROP, weight: 14 }),
  ...at([...DESTROYING, "before COMMIT", "before restore's COMMIT", "after any statement"], {
    kind: "A statement or its answer delayed, while other processes went on",
    weight: 2.5,
    strike: ({ random }) => sleep(100 + random.below(500), true),
  }),
  ...at(["before COMMIT"], {
    kind: "Every Postgres connection of coldthread terminated",
    ...{ weight: 2, costly: true },
    async strike({ crew: { site } }) {
      const { rows } = await site.admin.query(`select pg_terminate_backend(pid) as ended from pg_stat_activity
        where datname = current_database() and usename = 'archiver'`);
      return rows.some(({ ended }) => ended);
    },
  }),
];

/** The statement and the end of the server race. */
function restart(kind: string, server: string, work: (site: Site) => Promise<unknown>): Effect {
  return {
    ...{ kind, alone: server, weight: 1, costly: true },
    async strike({ crew, release }) {
      release();
      await work(crew.site);
      return true;
    },
  };
}

function restarts({ redis }: Site): Fault[] {
  const postgres = (kind: string, end: "kill" | "stop"): Effect =>
    restart(kind, "servers", async (site) => {
      await site.postgres[end]();
      await site.postgres.start();
      await restartPooler(site);
    });
  const always = [
    ...during(["COMMIT"], postgres("Postgres crashed and restarted", "kill")),
    ...during(["restore"], postgres("Postgres shut down and restarted", "stop")),
    ...during(["COMMIT"], {
      ...restart("The pooler killed and restarted", "servers", restartPooler),
      ...{ weight: 3, essential: true, suits: ({ actor }) => actor.pooled },
    }),
  ];
  if (!redis) return always;
  const restartRedis = (): Promise<void> => redis.kill().then(() => redis.start());
  const emptyRedis = (): Promise<void> => withRedis(redis.url, (client) => client.flushall()).then(restartRedis);
  return [
    ...always,
    ...during(["COMMIT"], { ...restart("Redis killed and restarted", "redis", restartRedis), weight: 2 }),
    ...during(["snapshot"], { ...restart("Redis restarted without its data", "redis", emptyRedis), weight: 2 }),
  ];
}

function store(kind: string, steps: Step[], how: Spoiling, weight: number): Fault[] {
  return during(steps, {
    kind: `Store ${kind}`,
    weight,
    costly: how.stall || how.stallAfter !== undefined,
    async strike({ spoil, keys: [path = ""], crew: { site } }) {
      spoil(how);
      const key = path.slice(path.indexOf("threads/"));
      // An earlier attempt may have landed, and only its answer been lost.
      if (how.drop && !(await site.objects.read(key))) site.record.droppedUploads.push(key);
      return true;
    },
  });
}

const stores = [
  ...store("answered 500", ["upload", "read-back", "any request"], { answer: { status: 500 } }, 4),
  ...store("answered 500", ["clean-up", ...RECORDS], { answer: { status: 500 } }, 1.5),
  ...store("answered 503", ["upload", "download"], { answer: { status: 503 } }, 4),
  ...store("answered 409", ["upload"], { answer: { status: 409 } }, 4),
  ...store("stalled", ["upload"], { stall: true }, 1),
  ...store("stalled", ["read-back", "download"], { stallAfter: 100 }, 1),
  ...store("cut a body short", ["read-back", "download"], { cutAfter: 100 }, 4),
  ...store("corrupted a body", ["upload"], { corrupt: "request" }, 4),
  ...store("corrupted a body", ["read-back", "download"], { corrupt: "response" }, 4),
  ...store("acknowledged a PUT and dropped it", ["upload"], { drop: true }, 8),
  ...store("took a request and lost its answer", ["upload", "any request"], { reset: "after" }, 4),
  ...store("took a request and lost its answer", RECORDS, { reset: "after" }, 1.5),
  ...during(["upload", "journal copy", "erasure's object", "forgotten mark"], {
    kind: "Store answered 503 to every retry",
    weight: 1.5,
    async strike({ actor, keys, spoil, release }) {
      spoil({ answer: { status: 503 } });
      for (const key of keys) actor.unavailable.add(key);
      release();
      await sleep(PATIENCE / 2);
      for (const key of keys) actor.unavailable.delete(key);
      return true;
    },
  }),
];

function fullDisk({ disk }: Site): Fault[] {
  if (!disk?.method) return [];
  return at(["after intent"], {
    kind: `Disk full under a folder store (${disk.method})`,
    ...{ alone: "servers", undisturbed: true, weight: 2, costly: true },
    suits: ({ actor, keys }) => actor.pid !== undefined && keys.length > 0,
    async strike({ crew: { actors }, keys: [key = ""], release, follow }) {
      // A batch whose files could not be written gives its keys up without ever starting on its commit.
      let next: Step | undefined;
      follow(({ step, keys }) => {
        if (keys.includes(key) && (step === "COMMIT" || step === "settling")) next ??= step;
      });
      const free = disk.fill(actors.flatMap(({ pid }) => pid ?? []));
      release();
      await eventually(() => next !== undefined, PATIENCE).finally(free);
      return next === "settling";
    },
  });
}

const deletions = at(["after snapshot", "before thread locks", "after restore", "after restore's COMMIT"], {
  kind: "A chat deleted while it was being archived or restored",
  weight: 1.5,
  costly: true,
  suits: ({ threads }) => threads.length > 0,
  async strike({ crew: { users }, threads, random, release }) {
    const chat = users.chats[random.pick(threads)];
    if (!chat) return false;
    const deleting = users.deleteChat(chat);
    // It may have to wait for a lock that the held process has.
    await within(deleting, 400);
    release();
    return deleting;
  },
});

function disaster(kind: string, strike: Effect["strike"]): Fault[] {
  return during(["COMMIT"], {
    ...{ kind, strike, alone: "servers", weight: 0.9, costly: true, essential: true },
    suits: (_, { users }) => users.chats.length > 4,
  });
}

const disasters = [
  ...disaster("A clone that tries to act", cloneActs),
  ...disaster("A lagging replica promoted", failOver),
  ...disaster("The store put back from a backup", putStoreBack),
];

export function everyFault(site: Site): Fault[] {
  const ofStore = site.store === "bucket" ? stores : fullDisk(site);
  return [...kills(site), ...freezes, ...connections, ...restarts(site), ...ofStore, ...deletions, ...disasters];
}
