import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import type { EndpointAddress } from "../../monitoring/endpoint.js";
import { examples } from "../options.js";
import { asService, portOf, secretIn, timingFromEnvironment } from "../service.js";

interface WorkerFlags {
  metricsPort?: string;
  metricsHost?: string;
}

export function addWorker(program: Command): void {
  program
    .command("worker")
    .description("run queued sweeps and restores, and the schedule; SIGTERM finishes the jobs in hand")
    .option("--metrics-port <port>", "serve /metrics, /healthz and /readyz on this port")
    .option("--metrics-host <address>", "where to listen (default: 127.0.0.1); others need COLDTHREAD_METRICS_TOKEN")
    .addHelpText(
      "after",
      examples(
        "worker",
        "worker --metrics-port 9464",
        "worker --config support-bot.yaml --queue-url redis://127.0.0.1:6379",
      ),
    )
    .action(async (flags: WorkerFlags, command: Command) => {
      const timing = timingFromEnvironment();
      const address = metricsAddress(flags);
      await asService(command, async (context, signal) => {
        const { runWorker } = await import("../../../workers/worker.js");
        if (!address) return runWorker(context, { signal, timing });
        const { withEndpoint } = await import("../../monitoring/endpoint.js");
        return withEndpoint(context, address, (counted) => runWorker(counted, { signal, timing }));
      });
    });
}

function metricsAddress({ metricsPort, metricsHost }: WorkerFlags): EndpointAddress | undefined {
  if (metricsPort !== undefined) {
    const port = portOf(metricsPort, "--metrics-port");
    return { port, host: metricsHost || "127.0.0.1", token: secretIn("COLDTHREAD_METRICS_TOKEN") };
  }
  if (metricsHost === undefined) return undefined;
  throw new UsageError("--metrics-host needs a port", { hint: "Add --metrics-port 9464." });
}
