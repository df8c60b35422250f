import type { Command } from "commander";
import { examples } from "../options.js";
import { printResult, withContext } from "../session.js";

export function addPause(program: Command): void {
  program
    .command("pause")
    .description("stop every deletion, on all workers, until resume")
    .requiredOption("--reason <text>", "why, for the journal and for whoever is refused")
    .addHelpText("after", examples('pause --reason "incident 4711"'))
    .action(async ({ reason }: { reason: string }, command: Command) => {
      const { pause } = await import("../../core/pause.js");
      const result = await withContext(command, (context) => pause(context, reason));
      await printResult(command, result, () => "Paused. No process deletes a row until `coldthread resume`.");
    });
}

export function addResume(program: Command): void {
  program
    .command("resume")
    .description("allow deletion again after pause")
    .addHelpText("after", examples("resume"))
    .action(async (_flags: object, command: Command) => {
      const { resume } = await import("../../core/pause.js");
      const result = await withContext(command, resume);
      await printResult(command, result, ({ wasPaused }) => (wasPaused ? "Resumed." : "It was not paused."));
    });
}
