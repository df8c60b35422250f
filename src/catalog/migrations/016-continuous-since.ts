export const continuousSince: string = `
-- When the owner was last found to have been through a crash, a failover or a restore, as a clone would seem to have.
alter table coldthread.control add continuous_since timestamptz;
`;
