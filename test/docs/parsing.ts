import { descendants, pathOf } from "../../scripts/command-reference.js";
import { createProgram } from "../../src/cli/program.js";

/** The arguments of each call of coldthread in a line of shell. */
export function callsIn(line: string): string[][] {
  const calls: string[][] = [[]];
  for (const [word] of line.matchAll(/(?:"[^"]*"|'[^']*'|[^\s"'])+/g)) {
    if (/^(&&|[|<>#])$/.test(word)) calls.push([]);
    else calls.at(-1)?.push(word.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));
  }
  return calls.filter(([name]) => name === "coldthread").map((words) => words.slice(1));
}

/** Parses as the command line does, and stops short of the action. */
export function commandRunBy(args: string[]): string {
  const parser = createProgram();
  const reached: string[] = [];
  for (const command of [parser, ...descendants(parser)]) {
    command.configureOutput({ outputError() {} });
    if (command.commands.length === 0) command.action(() => void reached.push(pathOf(command)));
  }
  parser.hook("preAction", (_, command) => {
    if (command.commands.length > 0) throw new Error(`${args.join(" ")} names no subcommand`);
  });
  parser.parse(args, { from: "user" });
  return reached.join();
}
