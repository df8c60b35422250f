import { existsSync, rmSync, writeFileSync } from "node:fs";
import { onExit } from "./on-exit.js";
import { run } from "./run.js";

const SERVICE_POLICY = "/usr/sbin/policy-rc.d";

/** Installs a Debian package without starting its service. Needs root. */
export async function installWithApt(name: string): Promise<void> {
  const env = { ...process.env, DEBIAN_FRONTEND: "noninteractive" };
  await run("apt-get", ["update", "-qq"], { env });

  // Debian asks this script before it starts a service, and 101 means no. An administrator's own script stays.
  const isOurs = !existsSync(SERVICE_POLICY);
  const removePolicy = (): void => {
    if (isOurs) rmSync(SERVICE_POLICY, { force: true });
  };
  if (isOurs) writeFileSync(SERVICE_POLICY, "#!/bin/sh\nexit 101\n", { mode: 0o755 });
  const cancelOnExit = onExit(removePolicy);
  try {
    await run("apt-get", ["install", "-qqy", "--no-install-recommends", name], { env });
  } finally {
    cancelOnExit();
    removePolicy();
  }
}
