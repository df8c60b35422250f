export const encrypted: string = `
-- Every process that writes to the store asks whether there is one.
create index archives_encrypted on coldthread.archives (archived_at) where key like '%.age';
`;
