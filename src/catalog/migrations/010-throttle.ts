import { copyGrants } from "./grants.js";

export const throttle: string = `
-- At most one row: until when batches have booked limits.bytesPerSecond. It looks only seconds ahead, so a crash may
-- lose it, and writing it costs no flush.
create unlogged table coldthread.throttle (
  singleton boolean primary key default true check (singleton),
  booked_until timestamptz not null
);

${copyGrants("coldthread.control", "coldthread.throttle")}
`;
