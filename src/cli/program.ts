import { createRequire } from "node:module";
import { Command } from "commander";
import { STORE_FORMS } from "../settings/wording.js";
import { addArchive, addForget, addRuns, addTrim } from "./commands/archive.js";
import { addExport, addJournal, addReport } from "./commands/audit.js";
import { addList, addReplay, addSearch, addShow, addThreads } from "./commands/browse.js";
import { addDemo } from "./commands/demo.js";
import { addErase, addReceipt } from "./commands/erase.js";
import { addExtract } from "./commands/extract.js";
import { addPause, addResume } from "./commands/pause.js";
import { addPlan } from "./commands/plan.js";
import { addReclaim } from "./commands/reclaim.js";
import { addRebuild, addReindex, addRestore } from "./commands/recovery.js";
import { addExpire, addExtend, addHold } from "./commands/retention.js";
import { addServe, addTokenCommands, addWorker } from "./commands/services.js";
import { addDoctor, addGuard, addInit } from "./commands/setup.js";
import { addStats } from "./commands/stats.js";
import { addDrill, addVerify } from "./commands/verify.js";
import { examples } from "./shared/flags.js";
import { printNotice } from "./shared/output.js";

// In the order of the help. Each loads its operation only when it runs, so that every command starts quickly.
const COMMANDS: ((program: Command) => void)[] = [
  addDemo,
  addInit,
  addDoctor,

  addStats,
  addPlan,
  addArchive,
  addTrim,
  addForget,
  addReclaim,
  addDrill,
  addRuns,

  addRestore,
  addRebuild,
  addReindex,

  addThreads,
  addList,
  addShow,
  addSearch,
  addReplay,
  addExtract,
  addVerify,

  addHold,
  addErase,
  addReceipt,
  addExpire,
  addExtend,
  addJournal,
  addExport,
  addReport,

  addPause,
  addResume,

  addWorker,
  addServe,
  addTokenCommands,
  addGuard,
];

const EXIT_CODES = `
Exit codes:
  0 done    1 failed, in whole or part    2 bad usage or settings    3 no such thread
  4 refused    5 an archive or the journal is damaged    6 not ready yet (thawing)`;

export function createProgram(): Command {
  const { version } = createRequire(import.meta.url)("coldthread/package.json");
  const program = new Command("coldthread")
    .description("Archives LangGraph threads from Postgres to object storage, verifies them, and brings them back.")
    .version(version)
    .option("--config <file>", "settings file (default: ./coldthread.yaml)")
    .option("--database-url <url>", "the Postgres that holds the checkpoints (COLDTHREAD_DATABASE_URL)")
    .option("--store <url>", `${STORE_FORMS} (COLDTHREAD_STORE)`)
    .option("--schema <name>", "the schema to act on (COLDTHREAD_SCHEMA, default: public)")
    .option("--queue-url <url>", "redis:// or a direct postgres:// URL for the queue (COLDTHREAD_QUEUE_URL)")
    .option("--actor <name>", "who is acting, for the journal (default: the system user)")
    .option("--case <name>", "the case or ticket, for the journal")
    .option("--json", "print JSON: one object, or one a line for lists")
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: (text) => printNotice(usageLine(text)) })
    .exitOverride()
    .addHelpText("after", `${examples("plan", "archive --limit 100", "restore 1f0c2a")}\n${EXIT_CODES}`);
  for (const add of COMMANDS) add(program);
  return program;
}

/** Commander's message for a usage error, as one line. */
function usageLine(text: string): string {
  const [problem = "", suggestion] = text
    .trim()
    .replace(/^error: /, "")
    .split("\n");
  // A misspelt option may carry a URL with its password.
  const line = problem.replace(/(unknown option '[^=']*)=.*'/, "$1'").replace(/\.$/, "");
  return `${line.charAt(0).toUpperCase()}${line.slice(1)}. ${suggestion?.replace(/^\(|\)$/g, "") ?? "Add --help to see the usage."}`;
}
