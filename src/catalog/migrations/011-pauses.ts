import { copyGrants } from "./grants.js";

export const pauses: string = `
-- The pauses that stand. One that is lifted is left only in the journal.
create table coldthread.pauses (
  id int generated always as identity primary key,
  paused_at timestamptz not null default now(),
  paused_by text not null,
  reason text not null
);

${copyGrants("coldthread.control", "coldthread.pauses")}

-- An earlier release may be pausing at this moment.
lock table coldthread.control;
insert into coldthread.pauses (paused_at, paused_by, reason)
  select paused_at, coalesce(paused_by, ''), coalesce(pause_reason, '') from coldthread.control where paused_at is not null;
-- A sweep of an earlier release that is still running then fails, where it would have missed a new pause.
alter table coldthread.control drop paused_at, drop paused_by, drop pause_reason;
`;
