// The commands `pause` and `resume`.
import type { Command } from "commander";
import { printable } from "../../base/text.js";
import type { Pause } from "../../catalog/control.js";
import type { ResumeResult } from "../../core/pause.js";
import { examples, positiveInteger } from "../shared/flags.js";
import { formatTime } from "../shared/output.js";
import { printResult, withContext } from "../shared/run-command.js";

export function addPause(program: Command): void {
  program
    .command("pause")
    .description("stop every deletion, on all workers, until resume lifts this pause")
    .requiredOption("--reason <text>", "why, for the journal and for whoever is refused")
    .addHelpText("after", examples('pause --reason "incident 4711"'))
    .action(async ({ reason }: { reason: string }, command: Command) => {
      const { pause } = await import("../../core/pause.js");
      const result = await withContext(command, (context) => pause(context, reason));
      await printResult(command, result, ({ pauseId, pauses }) => [
        `Paused. No process deletes a row until \`coldthread resume ${pauseId}\`.`,
        ...listPauses(
          "These stand too, until each is lifted:",
          pauses.filter(({ id }) => id !== pauseId),
        ),
      ]);
    });
}

export function addResume(program: Command): void {
  program
    .command("resume")
    .description("lift a pause; deletion is allowed again once none stands")
    .argument("[number]", "the pause to lift, needed if there are several", positiveInteger("The pause's number"))
    .addHelpText("after", examples("resume", "resume 2"))
    .action(async (pauseId: number | undefined, _flags: object, command: Command) => {
      const { resume } = await import("../../core/pause.js");
      await printResult(command, await withContext(command, (context) => resume(context, { pauseId })), describeResume);
    });
}

function describeResume({ lifted, paused, pauses }: ResumeResult): string[] {
  if (!lifted && !paused) return ["It was not paused."];
  return [
    ...listPauses(paused ? "Lifted:" : "Resumed. Lifted:", lifted ? [lifted] : []),
    ...listPauses("Deletion is still paused:", pauses),
  ];
}

function listPauses(heading: string, pauses: Pause[]): string[] {
  const lines = pauses.map(({ id, by, since, reason }) =>
    printable(`  pause ${id}, by ${by} at ${formatTime(since)} UTC: ${reason}`),
  );
  return lines.length > 0 ? [heading, ...lines] : [];
}
