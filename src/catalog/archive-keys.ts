// Finds rows of the view `archives` by key. The view computes each key, and the index holds only the start of its digest.

/** SQL: the `key_start` of a key, or of a thread's prefix. */
export function keyStartOf(key: string): string {
  return `substr(${key}, 12, 7)`;
}

/** SQL: whether a row of `archives` has this key. */
export function keyIs(key: string): string {
  return `key_start = ${keyStartOf(key)} and key = ${key}`;
}

/** SQL: whether a row of `archives` has one of the keys in this array. */
export function keyIsAmong(keys: string): string {
  return `key_start = any(array(select ${keyStartOf("wanted")} from unnest(${keys}::text[]) wanted)) and key = any(${keys})`;
}

/** SQL: whether the key of a row of `archives` starts with this prefix, which has a thread's whole digest. */
export function keyIsUnder(prefix: string): string {
  return `key_start = ${keyStartOf(prefix)} and starts_with(key, ${prefix})`;
}
