import type { Reporter, TestModule } from "vitest/node";

/** Ends a run that lacked a server or a tool by saying why, and which tests did not run. */
export class LeftOutReporter implements Reporter {
  onTestRunEnd(modules: readonly TestModule[]): void {
    const reasons = Object.values(modules[0]?.project.getProvidedContext().servers.missing ?? {});
    if (reasons.length === 0) return;

    const skipped = modules.flatMap((module) =>
      [...module.children.allTests("skipped")].map((test) => `${module.relativeModuleId} > ${test.fullName}`),
    );
    const list = (lines: string[]) => lines.map((line) => `  ${line}\n`).join("");
    console.log(`Tests left out of this run: ${skipped.length}\n${list(skipped)}`);
    console.log(`Programs that could not be had:\n${list(reasons)}`);
  }
}
