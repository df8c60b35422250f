import { defineConfig } from "vitest/config";

// Apart from the suite: it needs the git history and the npm registry, and one Node version is enough.
export default defineConfig({
  test: {
    include: ["test/upgrade/*.test.ts"],
    globalSetup: "test/support/global-setup.ts",
    setupFiles: "test/support/file-setup.ts",
    testTimeout: 360_000,
    hookTimeout: 600_000,
  },
});
