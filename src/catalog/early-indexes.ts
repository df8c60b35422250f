// Migrations 5 and 9 each index the journal. In their transaction, reading a first release's journal would keep the
// catalog locked for seconds for each gigabyte. So the indexes are built beforehand, and the two get an empty stand-in.

import { UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import type { Database } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { copyGrants } from "./migrations/grants.js";

/** The first and the last migration that get the stand-in. */
export const STAND_IN_VERSIONS = { first: 5, last: 9 };

const INDEXES = Object.entries({
  journal_policies: "action = 'policy'",
  journal_forks: "action in ('fork', 'fork-accepted')",
}).map(([name, condition]) => ({ name, early: `early_${name}`, on: `on coldthread.journal (id) where ${condition}` }));

/** A deadlock, or a name that is taken: another process has begun the same build at the same moment. */
const CLASHES = ["40P01", "42P07", "23505"];
/** A role's own timeouts still apply here: lifted outside a transaction, they would be for a pooler's other clients too. */
const TIMEOUTS = ["57014", "55P03"];

const isValid = (index: string): string => `exists (select from pg_index join pg_class c on c.oid = indexrelid
  where relnamespace = 'coldthread'::regnamespace and relname = '${index}' and indisvalid)`;

/** A build that was cut off leaves an invalid index. Each statement runs alone, outside any transaction. */
const buildStatements = ({ early, on }: (typeof INDEXES)[number]): string[] => [
  `drop index concurrently if exists coldthread.${early};`,
  `create index concurrently ${early} ${on};`,
];

export const BUILD_JOURNAL_INDEXES: string[] = INDEXES.flatMap(buildStatements);

/** Builds those that are missing, or waits for another process that is doing so. Nobody else has to wait. */
export async function buildJournalIndexes(db: Database): Promise<void> {
  for (const index of INDEXES) {
    for (;;) {
      const [state] = await db.query<{ built: boolean; busy: boolean }>(
        `select ${isValid(index.early)} or ${isValid(index.name)} as built, exists (select from pg_locks
          where mode = 'ShareUpdateExclusiveLock' and relation = 'coldthread.journal'::regclass
            and database = (select oid from pg_database where datname = current_database())) as busy`,
      );
      if (state?.built) break;
      try {
        if (state?.busy) await sleep(50 + 100 * Math.random());
        else for (const statement of buildStatements(index)) await db.query(statement);
      } catch (error) {
        if (TIMEOUTS.includes(sqlState(error) ?? "")) throw cutOff(error);
        if (!CLASHES.includes(sqlState(error) ?? "")) throw error;
      }
    }
  }
}

function cutOff(cause: unknown): UnavailableError {
  return new UnavailableError("Postgres cancelled the indexing of the journal, so the catalog is not upgraded yet", {
    hint: "Lift this role's statement_timeout and lock_timeout, or run the output of `coldthread init --print-sql` in psql.",
    cause,
  });
}

export const SET_JOURNAL_ASIDE = `alter table coldthread.journal rename to real_journal;
create table coldthread.journal (id bigint, action text);
${copyGrants("coldthread.real_journal", "coldthread.journal")}`;

export const PUT_JOURNAL_BACK = `drop table coldthread.journal;
alter table coldthread.real_journal rename to journal;
do $$ begin
${INDEXES.map(
  ({ name, early, on }) => `if ${isValid(early)} then alter index coldthread.${early} rename to ${name};
else drop index if exists coldthread.${early}; create index ${name} ${on};
end if;`,
).join("\n")}
end $$;`;
