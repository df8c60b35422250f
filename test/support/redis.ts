import { REDIS_DATABASES, withRedis } from "./launch/redis.js";
import { requireServer } from "./servers.js";

/** The URL of an empty Redis database that no other test is using. */
export function redisTarget(): Promise<{ url: string }> {
  const { url } = requireServer("redis");
  return withRedis(url, async (redis) => {
    const database = 1 + ((await redis.incr("databases-handed-out")) % (REDIS_DATABASES - 1));
    await redis.select(database);
    await redis.flushdb();
    return { url: `${url}/${database}` };
  });
}
