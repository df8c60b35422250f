import { readFileSync } from "node:fs";
import { hostname } from "node:os";

/** Where a URL leads, as far as the client can tell. */
export interface Target {
  hosts: { name: string; port: number }[];
  user: string;
  database: string;
}

export interface Machine {
  name: string;
  /** Linux's id for this boot, which the containers of one host share. Empty elsewhere. */
  boot: string;
  /** In a Kubernetes pod, the domain of its namespace's services. */
  serviceDomain: string | undefined;
}

/** How this process reaches its database. */
export interface Route {
  /** Hosts, ports and the database's name. */
  address: string;
  user: string;
  /** Both are empty unless the address is local, so that it leads somewhere else from another machine. */
  machine: string;
  boot: string;
}

/** A socket, a name with no domain, loopback, and what Docker gives to containers on every host. */
const LOCAL = /^(\/.*|[^.:]*|127\..*|0\.0\.0\.0|::1?|172\.17\..*|.*\.(localhost|localdomain|docker\.internal))$/;
const SHORT_NAME = /^(?!localhost$)[a-z][\w-]*$/;

export function routeTo({ hosts, user, database }: Target, machine: Machine = thisMachine()): Route {
  const named = hosts.map(({ name, port }) => {
    const host = name.toLowerCase() || "localhost";
    return { host: machine.serviceDomain && SHORT_NAME.test(host) ? `${host}.${machine.serviceDomain}` : host, port };
  });
  const address = `${named.map(({ host, port }) => `${host}:${port}`).join()}/${database}`;
  const isLocal = named.some(({ host }) => LOCAL.test(host));
  return { address, user, machine: isLocal ? machine.name : "", boot: isLocal ? machine.boot : "" };
}

function thisMachine(): Machine {
  return {
    name: hostname(),
    boot: systemFile("/proc/sys/kernel/random/boot_id").trim(),
    serviceDomain: /^search\s+(\S+\.svc\.\S+)/m.exec(systemFile("/etc/resolv.conf"))?.[1],
  };
}

function systemFile(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}
