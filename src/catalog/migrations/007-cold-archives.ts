/** When an archive of `coldthread.archives` was last read back, or found in a cold storage class. */
export const LAST_LOOK = "greatest(checked_at, seen_cold_at)";

export const coldArchives: string = `
alter table coldthread.archives add column seen_cold_at timestamptz;
drop index coldthread.archives_checked_at;
create index archives_checked_at on coldthread.archives ((${LAST_LOOK}));
`;
