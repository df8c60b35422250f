import { copyGrants } from "./grants.js";

export const journalNames: string = `
-- The ids of threads that the journal speaks of and that have no archive. Hashing every live id would be too slow.
create table coldthread.journal_names (
  thread_digest text collate "C" primary key,
  schema_name text collate "C" not null,
  thread_id text collate "C" not null
);

-- Whoever could read or write the journal must still be able to.
${copyGrants("coldthread.journal", "coldthread.journal_names")}

create index journal_policies on coldthread.journal (id) where action = 'policy';
`;
