import type { Sql } from "../db/sql.js";

/** The metadata of one root checkpoint, as JSON text. */
export interface RootMetadata {
  id: string;
  json: string;
}

/** For each key, the newest of the checkpoints that has it. Postgres words the value, as it does for a live thread. */
export function newestValues(
  sql: Sql,
  checkpoints: RootMetadata[],
  keys: string[],
): Promise<{ key: string; id: string; value: string }[]> {
  return sql.query(
    `select distinct on (key) key, id, value
      from unnest($1::text[], $2::text[]::jsonb[]) c(id, metadata), unnest($3::text[]) key,
        lateral (select metadata->>key as value) v
      where value is not null order by key, id collate "C" desc`,
    [checkpoints.map(({ id }) => id), checkpoints.map(({ json }) => json), keys],
  );
}
