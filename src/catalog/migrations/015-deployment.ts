export const deployment: string = `
-- A worker of the first release that is still running never asks for the catalog's version. It would fail the jobs that
-- it takes, and use up the schedule's slots. It does stop once database_id has changed, so that is left empty.
alter table coldthread.control rename database_id to deployment_id;
alter table coldthread.control add database_id text;
`;
