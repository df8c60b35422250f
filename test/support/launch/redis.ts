import { Redis } from "ioredis";
import type { Program } from "../../../scripts/installers/programs.js";
import { ensureProgram } from "../../../scripts/installers/programs.js";
import { privateFolder } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { ServerProcess } from "./server-process.js";

export const REDIS: Program = {
  name: "Redis",
  executables: ["redis-server"],
  variable: "SANDBOX_REDIS_BIN",
  conda: "redis-server",
  apt: "redis-server",
  brew: "redis",
};

export const REDIS_DATABASES = 1024;

/** With `durable`, what was acknowledged survives a restart or a kill. */
export async function startRedis({
  durable = false,
  args = [] as string[],
} = {}): Promise<ServerProcess & { url: string; port: number }> {
  const program = await ensureProgram(REDIS);
  const port = await freePort();
  const url = `redis://${LOOPBACK}:${port}`;
  const persistence = durable ? ["--appendonly", "yes", "--appendfsync", "always"] : [];
  const server = new ServerProcess({
    name: REDIS.name,
    program,
    args: [
      "--bind",
      LOOPBACK,
      "--port",
      `${port}`,
      "--databases",
      `${REDIS_DATABASES}`,
      "--save",
      "",
      ...persistence,
      ...args,
    ],
    folder: privateFolder("redis"),
    probe: () => withRedis(url, (redis) => redis.ping()),
  });
  return Object.assign(await server.launch(), { url, port });
}

export async function withRedis<T>(url: string, work: (redis: Redis) => Promise<T>): Promise<T> {
  const redis = new Redis(url, { lazyConnect: true, retryStrategy: () => null });
  // Commands reject with their errors. With no listener, ioredis would print each as well.
  redis.on("error", () => undefined);
  await redis.connect();
  try {
    return await work(redis);
  } finally {
    redis.disconnect();
  }
}
