// An application in each language, deployed as pods behind a balancer, and users who chat with it without a break.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { copyFileSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { onCleanup } from "../support/cleanup.js";
import { temporaryFolder } from "../support/stores.js";
import { requireTool } from "../support/tools.js";
import { PROJECT, RELEASE } from "./release.js";

export type Language = "js" | "python";
export type Wrapper = "old" | "bridge" | "new";
type Environment = Record<string, string>;

const read = (...path: string[]) => readFileSync(join(...path), "utf8");

/** The very text that users are told to copy. */
function bridgeIn(language: Language): string {
  const section = read(PROJECT, "CHANGELOG.md").split("#### The bridge")[1];
  return section.split(`\`\`\`${language}\n`)[1].split("```")[0];
}

/** Returns the command that starts the application. */
function install(language: Language, wrapper: Wrapper, folder: string): string[] {
  const script = language === "js" ? "application.mjs" : "application.py";
  copyFileSync(join(PROJECT, "test/upgrade", script), join(folder, script));
  if (language === "python") {
    const copy = read(RELEASE, "python/coldthread.py") + (wrapper === "bridge" ? bridgeIn(language) : "");
    if (wrapper === "new") symlinkSync(join(PROJECT, "python/coldthread"), join(folder, "coldthread"));
    else writeFileSync(join(folder, "coldthread.py"), copy);
    return [requireTool("python"), script];
  }
  mkdirSync(join(folder, "node_modules"));
  const packages = {
    coldthread: wrapper === "old" ? RELEASE : PROJECT,
    "coldthread-old": RELEASE,
    "@langchain": join(wrapper === "old" ? RELEASE : PROJECT, "node_modules/@langchain"),
  };
  for (const [name, target] of Object.entries(packages)) symlinkSync(target, join(folder, "node_modules", name));
  writeFileSync(
    join(folder, "wrapper.mjs"),
    wrapper === "bridge"
      ? `${bridgeIn(language)}\nexport const wrap = upgrading;`
      : 'export { rehydrating as wrap } from "coldthread/langgraph";',
  );
  return [process.execPath, script];
}

export async function startPod(language: Language, wrapper: Wrapper, env: Environment) {
  const cwd = temporaryFolder();
  const [program, ...args] = install(language, wrapper, cwd);
  const child = spawn(program, args, { cwd, env: { ...process.env, ...env } });
  onCleanup(() => void child.kill("SIGKILL"));
  let stderr = "";
  child.stderr.on("data", (text) => (stderr += text));
  child.stdin.on("error", () => {});
  const answers = new EventEmitter().setMaxListeners(0).on("error", () => {});
  child.on("close", () => answers.emit("error", new Error(`The application ended: ${stderr}`)));
  createInterface(child.stdout).on("line", (line) => {
    const { id = "ready", ...answer } = JSON.parse(line);
    answers.emit(id, answer);
  });
  await once(answers, "ready");

  const sent: Promise<unknown>[] = [];
  return {
    async send(action: "say" | "read" | "turns" | "delete", thread: string, text?: string) {
      const id = String(sent.length);
      const answered = once(answers, id);
      sent.push(answered);
      child.stdin.write(`${JSON.stringify({ id, action, thread, text })}\n`);
      const [{ value, error }] = await answered;
      if (error) throw new Error(`${language} on the ${wrapper} wrapper, ${action} ${thread}: ${error}`);
      return value;
    },
    /** Finishes the requests in progress first. */
    stop: () => Promise.allSettled(sent).then(() => child.kill("SIGKILL")),
  };
}

const VISITS = ["new", "live", "archived", "trimmed", "delete"] as const;
type Visit = (typeof VISITS)[number];

/** How often each kind of visit that uses up a stored thread is made, at most, in one step of the upgrade. */
export const VISITS_PER_STEP = 3;

export class Application {
  /** What each thread must hold. A deleted one is empty. */
  readonly expected = new Map<string, string[]>();
  readonly failures: string[] = [];
  /** The threads that the last release archived or trimmed, and that no user has come back to. */
  readonly stored = { archived: [] as string[], trimmed: [] as string[] };
  private pods: Awaited<ReturnType<typeof startPod>>[] = [];
  private requests = 0;
  private started = 0;

  constructor(
    readonly language: Language,
    private readonly env: Environment,
  ) {}

  /** Starts a pod beside the one that is running, so that both take requests. */
  async addPod(wrapper: Wrapper): Promise<void> {
    this.pods.push(await startPod(this.language, wrapper, this.env));
  }

  async removeOldestPod(): Promise<void> {
    await this.pods.shift()?.stop();
  }

  /** A turn fails unless the graph had every earlier one. */
  async say(thread: string): Promise<void> {
    const text = `message ${this.requests}`;
    const expected = [...(this.expected.get(thread) ?? []), text, "ok"];
    assert.deepEqual(await this.pod().send("say", thread, text), expected, `The history of ${thread}`);
    this.expected.set(thread, expected);
  }

  async startChat(): Promise<string> {
    const thread = `${this.language}/${this.started++}`;
    await this.say(thread);
    return thread;
  }

  read(thread: string): Promise<string[]> {
    return this.pod().send("read", thread);
  }

  /** Users of every kind visit at least once, and go on until `work` has ended. */
  async during(step: string, work: Promise<unknown>): Promise<void> {
    let ended = false;
    const end = work.catch(() => {}).then(() => (ended = true));
    const visit = (kind: Visit) => this.visit(kind).catch((error) => this.failures.push(`${step}: ${error.message}`));
    await Promise.all(
      VISITS.map(async (kind) => {
        const most = kind === "archived" || kind === "trimmed" ? VISITS_PER_STEP : Number.POSITIVE_INFINITY;
        for (let count = 0; count < most && !ended; count++) {
          await visit(kind);
          await Promise.race([sleep(500), end]);
        }
      }),
    );
  }

  /** Users of every kind visit each pod, with nothing else going on. */
  async visitEachPod(step: string): Promise<void> {
    const all = this.pods;
    for (const pod of all) {
      this.pods = [pod];
      await this.during(step, Promise.resolve());
    }
    this.pods = all;
  }

  private async visit(kind: Visit): Promise<void> {
    if (kind === "live") return this.say(`${this.language}/regular`);
    const thread = kind === "new" || kind === "delete" ? await this.startChat() : this.stored[kind].pop();
    assert.ok(thread, `No ${kind} thread is left`);
    if (kind === "archived") await this.say(thread);
    if (kind === "trimmed") assert.equal(await this.pod().send("turns", thread), 2, `The turns of ${thread}`);
    if (kind === "delete") {
      assert.deepEqual(await this.pod().send("delete", thread), [], `What is left of ${thread}`);
      this.expected.set(thread, []);
    }
  }

  private pod() {
    return this.pods[this.requests++ % this.pods.length];
  }
}
