import type { Command } from "commander";
import type { Context } from "../../operations/context.js";
import { examples } from "../options.js";
import { print } from "../output.js";
import { wantsJson } from "../session.js";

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
      const [{ withStage }, { tour }, { describeScene }] = await Promise.all([
        import("../../demo/stage.js"),
        import("../../demo/tour.js"),
        import("../views/demo.js"),
      ]);
      await withStage(async (stage) => {
        for await (const scene of tour(stage)) {
          await print(json ? JSON.stringify(scene) : describeScene(scene, color).join("\n"));
        }
        if (flags.serve) await leaveConsoleOpen(stage.context, json);
      });
      if (json) return;
      await print(`\nDone in ${process.uptime().toFixed(0)} s. The database and the folder are removed.`);
      await print("Next: set COLDTHREAD_DATABASE_URL and run `coldthread plan`, which changes nothing.");
    });
}

/** Ctrl-C ends the process, and the stage clears itself away as it does. */
async function leaveConsoleOpen(context: Context, json: boolean): Promise<void> {
  if (!json) await print("\nAdding two months of conversations, sweeps, holds and erasures for the console to show.");
  const { url, signInLink, replayLink, stopped } = await (await import("../../demo/console.js")).openConsole(context);
  const lines = [
    `\nThe console is open. This link signs you in:\n  ${signInLink}`,
    `Then try a thread with a crash, a subgraph, a fork and an approval:\n  ${replayLink}`,
    "Ctrl-C stops it, and removes the database and the folder.",
  ];
  await print(json ? JSON.stringify({ scene: "serving", url, signInLink }) : lines.join("\n"));
  await stopped;
}
