const UUID_V6 = /^([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}$/i;
const ISO_TIME = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d(?:\.\d+)?)(Z|[+-]\d\d:?\d\d)?$/;

/** A UUID's clock counts 100 ns ticks from 1582-10-15. */
const TICKS_PER_MILLISECOND = 10_000n;
const UUID_EPOCH = Date.UTC(1582, 9, 15);
const UUID_END = UUID_EPOCH + Number(2n ** 60n / TICKS_PER_MILLISECOND);

/** The time inside a UUIDv6. Null for an id of any other form. */
export function timeOfCheckpointId(id: string): Date | null {
  const parts = UUID_V6.exec(id);
  if (!parts) return null;
  const ticks = BigInt(`0x${parts[1]}${parts[2]}${parts[3]}`);
  return new Date(UUID_EPOCH + Number(ticks / TICKS_PER_MILLISECOND));
}

/** A checkpoint's `ts`, which the runtimes write in UTC. Null where it is malformed. */
export function timeOfTs(ts: string): Date | null {
  const parts = ISO_TIME.exec(ts);
  if (!parts) return null;
  const time = new Date(`${parts[1]}T${parts[2]}${parts[3] ?? "Z"}`);
  // The clock that wrote it also wrote the id, so a time that no id can hold, such as the year 9999, is no reading of it.
  return time.getTime() >= UUID_EPOCH && time.getTime() <= UUID_END ? time : null;
}

/** The times that these checkpoint ids and `ts` values hold. */
export function timesOf(ids: (string | null)[], stamps: (string | null)[]): Date[] {
  const times = [...ids.map((id) => timeOfCheckpointId(id ?? "")), ...stamps.map((ts) => timeOfTs(ts ?? ""))];
  return times.filter((time) => time !== null);
}

export function earliest(times: Date[]): Date | null {
  return times.reduce<Date | null>((first, time) => (first && first <= time ? first : time), null);
}

export function latest(times: Date[]): Date | null {
  return times.reduce<Date | null>((last, time) => (last && last >= time ? last : time), null);
}
