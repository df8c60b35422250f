import { checkQueue } from "../../queue/backend.js";
import type { Settings } from "../../settings/settings.js";
import { type Finding, failureFrom, orElse, warning } from "./check.js";

/** Only workers use the queue, so a broken one is a failure only where the settings ask for a queue or a schedule. */
export async function checkWorkQueue(settings: Settings): Promise<Finding[]> {
  try {
    const { kind, server, warnings } = await checkQueue(settings);
    const findings = warnings.map((message) => warning(message, "Change it before you start a worker."));
    return orElse(findings, `Workers can keep their jobs in ${kind === "redis" ? "Redis" : "Postgres"} at ${server}`);
  } catch (error) {
    const found = failureFrom(error);
    if (settings.queueUrl || settings.schedule) return [found];
    return [warning(found.message, `${found.hint} Only \`worker\` and --queue need it.`)];
  }
}
