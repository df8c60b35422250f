import type { Command } from "commander";
import { quoted } from "../../base/text.js";
import { examples } from "../options.js";
import { printResult, withContext } from "../session.js";

export function addForget(program: Command): void {
  program
    .command("forget")
    .argument("<id>", "the thread id")
    .description("the user deleted this chat: archive it now, and never restore it unasked")
    .addHelpText("after", examples("forget 1f0c2a", "forget --case TICKET-88 -- -odd-id"))
    .action(async (id: string, _flags: object, command: Command) => {
      const { forget } = await import("../../compliance/forget.js");
      await printResult(command, await withContext(command, (context) => forget(context, id)), ({ generation }) =>
        generation === null
          ? `Thread ${quoted(id)} is erased, since retention.onForget is erase.`
          : [
              `Thread ${quoted(id)} is forgotten, and kept in the store as generation ${generation}.`,
              "It can still be replayed. Only `coldthread restore --even-if-forgotten` brings it back.",
            ],
      );
    });
}
