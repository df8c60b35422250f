import type { Command } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { Context } from "../../core/context.js";
import { formatSize } from "../../settings/units.js";
import type { DemoStep, ThreadCounts } from "../demo/demo.js";
import { examples } from "../shared/flags.js";
import { formatRow, print } from "../shared/output.js";
import { wantsJson } from "../shared/run-command.js";

export function addDemo(program: Command): void {
  program
    .command("demo")
    .description(
      "archive, restore and replay real LangGraph threads in a throwaway Postgres; uses none of your settings",
    )
    .option("--serve", "then leave the web console open on the demo's data, until Ctrl-C")
    .addHelpText("after", examples("demo", "demo --serve"))
    .action(async (flags: { serve?: boolean }, command: Command) => {
      const json = wantsJson(command);
      const color = process.stdout.isTTY && process.stdout.hasColors();
      if (!json) await print("Starting a throwaway Postgres, an archive folder and a worker.");
      const { withDemoDeployment, runDemo } = await import("../demo/demo.js");
      await withDemoDeployment(async (deployment) => {
        for await (const step of runDemo(deployment)) {
          await print(json ? JSON.stringify(step) : (await describeStep(step, color)).join("\n"));
        }
        if (flags.serve) await leaveConsoleOpen(deployment.context, json);
      });
      if (json) return;
      await print(`\nDone in ${process.uptime().toFixed(0)} s. The database and the folder are removed.`);
      await print("Next: set COLDTHREAD_DATABASE_URL and run `coldthread plan`, which changes nothing.");
    });
}

/** Ctrl-C ends the process, and the deployment is removed as it exits. */
async function leaveConsoleOpen(context: Context, json: boolean): Promise<void> {
  if (!json) await print("\nAdding two months of conversations, sweeps, holds and erasures for the console to show.");
  const { url, signInLink, replayLink, stopped } = await (await import("../demo/console.js")).openConsole(context);
  const lines = [
    `\nThe console is open. This link signs you in:\n  ${signInLink}`,
    `Then try a thread with a crash, a subgraph, a fork and an approval:\n  ${replayLink}`,
    "Ctrl-C stops it, and removes the database and the folder.",
  ];
  await print(json ? JSON.stringify({ scene: "serving", url, signInLink }) : lines.join("\n"));
  await stopped;
}

const COLUMNS = [16, -7, -6, -9];
const BAR = 24;

async function describeStep(step: DemoStep, color: boolean): Promise<string[]> {
  const { renderTranscript } = await import("../../replay/render-text.js");
  const paint = (style: number, text: string): string => (color ? `\x1b[${style}m${text}\x1b[0m` : text);
  const heading = (text: string): string => `\n${paint(1, `▸ ${text}`)}`;
  const command = (text: string): string => paint(36, `  $ coldthread ${text}`);
  switch (step.scene) {
    case "written":
      return [
        heading("A LangGraph support agent talks to its customers"),
        `  ${counted(step.live.threads, "thread")}, with tool calls, a subgraph, approvals and a crash. The model is scripted.`,
      ];
    case "archived": {
      const line = (label: string, { threads, rows, bytes }: ThreadCounts): string => {
        const cells = [label, `${threads}`, rows.toLocaleString("en-US"), formatSize(bytes)];
        return `  ${formatRow(cells, COLUMNS)}  ${paint(32, bar(bytes / step.before.bytes))}`;
      };
      return [
        heading("A worker archives them, reads each archive back, and only then deletes"),
        command("archive --queue --older-than 0s"),
        paint(2, `  ${formatRow(["", "threads", "rows", "size"], COLUMNS)}`),
        line("Postgres before", step.before),
        line("Postgres after", step.after),
        line("Archive folder", step.stored),
        `  ${counted(step.kept, "thread")} stayed, because they wait for a person's approval.`,
      ];
    }
    case "frozen":
      return [
        heading("Even a paused approval can go, and come back"),
        command(`archive --queue --older-than 0s --include waiting --thread ${step.threadId}`),
        `  Archived while asking ${quoted(step.question ?? "")} Rows left: ${step.rowsLeft}.`,
      ];
    case "restored":
      return [command(`restore --queue ${step.threadId}`), `  ${counted(step.rows, "row")} are back, all identical.`];
    case "resumed":
      return [
        `  The answer is ${quoted(step.answer)}, and LangGraph carries on: ${step.ran.join(" → ")}.`,
        `  The agent says ${paint(32, quoted(step.reply))}`,
      ];
    case "replayed":
      return [
        heading("Archived again, it is replayed for an auditor, with nothing executed"),
        command(`replay ${step.threadId}`),
        renderTranscript(step.replay, { color })
          .trimEnd()
          .replace(/^(?=.)/gm, "  "),
      ];
  }
}

function bar(share: number): string {
  const eighths = Math.max(1, Math.round(8 * BAR * share));
  return `${"█".repeat(eighths >> 3)}${" ▏▎▍▌▋▊▉"[eighths % 8]}`.trimEnd();
}
