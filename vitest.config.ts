import { availableParallelism } from "node:os";
import { defineConfig } from "vitest/config";
import { BaseSequencer, type TestSpecification } from "vitest/node";
import { LeftOutReporter } from "./test/support/left-out-reporter.js";

const MOCKING_MODULES = [
  "test/compliance/too-many.test.ts",
  "test/extract/update.test.ts",
  "test/format/age-loading.test.ts",
  "test/sweep/pace.test.ts",
  "test/store/folder.test.ts",
];

/** Vitest starts the largest files first. These are small and slow, so they would run last, with the other workers idle. */
const START_FIRST = /test\/(python\/(pytest|aegra)|demo\/demo)\.test\.ts$/;

class SlowFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId }: TestSpecification) => (START_FIRST.test(moduleId) ? 0 : 1);
    return (await super.sort(files)).toSorted((a, b) => rank(a) - rank(b));
  }
}

const common = {
  setupFiles: "test/support/file-setup.ts",
  // Tests mostly wait for a server, so three run at once even on two cores.
  maxWorkers: Math.min(Math.max(availableParallelism() - 1, 3), 8),
  restoreMocks: true,
  unstubEnvs: true,
  testTimeout: 90_000,
  hookTimeout: 90_000,
};

export default defineConfig({
  test: {
    globalSetup: "test/support/global-setup.ts",
    reporters: ["default", new LeftOutReporter()],
    slowTestThreshold: 5000,
    sequence: { sequencer: SlowFirst },
    projects: [
      // Loading LangGraph and the AWS SDK afresh for every file would take a third of the run.
      {
        test: {
          ...common,
          name: "shared",
          isolate: false,
          include: ["test/**/*.test.ts"],
          exclude: ["test/package/**", "test/upgrade/**", ...MOCKING_MODULES],
        },
      },
      { test: { ...common, name: "alone", include: MOCKING_MODULES } },
    ],
  },
});
