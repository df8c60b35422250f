import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { parse, parseAllDocuments } from "yaml";
import { loadSettings } from "../../src/settings/load.js";
import { callsIn, commandRunBy } from "./parsing.js";

const path = (name: string) => fileURLToPath(new URL(`../../${name}`, import.meta.url));
const read = (name: string) => readFileSync(path(name), "utf8");
const compose = () => parse(read("docker-compose.yml").replace(/\$\{\w+:-([^}]*)\}/g, "$1"), { merge: true });
const containerOf = (name: string) =>
  parseAllDocuments(read(`config/kubernetes/${name}.yaml`))[0].toJS().spec.template.spec.containers[0];

test("every deployment file runs a command that exists, with flags that it has", () => {
  const commands = {
    image: JSON.parse(/^CMD (.*)/m.exec(read("Dockerfile"))[1]),
    unit: callsIn(/^ExecStart=\S+ (.*)/m.exec(read("config/coldthread.service"))[1])[0],
    compose: compose().services.console.command,
    workerPod: containerOf("worker").args,
    consolePod: containerOf("console").args,
  };
  expect(Object.values(commands).map(commandRunBy)).toEqual(["worker", "worker", "serve", "worker", "serve"]);
  expect(commands.image.at(-1)).toBe(/^ENV HEALTH_PORT=(\d+)/m.exec(read("Dockerfile"))[1]);
});

test("the compose file publishes on loopback only", () => {
  const ports = Object.values(compose().services).flatMap(({ ports = [] }) => ports);
  expect(ports).toHaveLength(4);
  for (const port of ports) expect(port).toMatch(/^127\.0\.0\.1:\d+:\d+$/);
});

test("the Kubernetes settings load, and schedule no deletion", () => {
  expect(loadSettings({ env: {}, configFile: path("config/kubernetes/settings.yaml") }).schedule).toBeFalsy();
});

test("the systemd unit restarts after every failure, and never gives up", () => {
  const unit = read("config/coldthread.service");
  expect(unit.match(/^(Restart|StartLimit).*/gm)).toEqual(["Restart=on-failure", "RestartSec=10"]);
});
