import { afterAll, aroundEach, inject } from "vitest";
import { cleanUp, withCleanup } from "./cleanup.js";
import { isolateEnvironment } from "./environment.js";
import { type Servers, useServers } from "./servers.js";

declare module "vitest" {
  interface ProvidedContext {
    servers: Servers;
  }
}

useServers(inject("servers"));
isolateEnvironment(process.env, inject("servers"));

aroundEach((runTest) => withCleanup(runTest));
afterAll(() => cleanUp());
