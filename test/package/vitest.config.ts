import { defineConfig } from "vitest/config";

// Apart from the suite: it needs the npm registry, and one Node version is enough.
export default defineConfig({
  test: { include: ["test/package/*.test.ts"], testTimeout: 600_000, hookTimeout: 900_000, slowTestThreshold: 0 },
});
