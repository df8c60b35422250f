import { expect, test } from "vitest";
import { routeTo } from "../../src/db/connection-settings.js";

test.for([
  ["db.example.com", undefined, "db.example.com", ""],
  ["10.0.0.5", undefined, "10.0.0.5", ""],
  ["2001:db8::1", undefined, "2001:db8::1", ""],
  ["PG-rw", "prod.svc.cluster.local", "pg-rw.prod.svc.cluster.local", ""],
  ["localhost", "prod.svc.cluster.local", "localhost", "here"],
  ...["postgres", "127.0.0.1", "::1", "/run/postgresql", "host.docker.internal", "172.17.0.2"].map((host) => [
    host,
    undefined,
    host,
    "here",
  ]),
])("the host %s, with the services of %s, is %s on the machine %j", ([name, serviceDomain, host, machine]) => {
  const target = { hosts: [{ name, port: 5432 }], user: "me", database: "app" };
  expect(routeTo(target, { name: "here", boot: "1", serviceDomain })).toMatchObject({
    address: `${host}:5432/app`,
    machine,
  });
});
