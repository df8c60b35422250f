import { deltaChannelHistoryTests, validate } from "@langchain/langgraph-checkpoint-validation";
import * as vitest from "vitest";
import { init } from "../../src/index.js";
import { applicationWith } from "./support.js";

// LangGraph's suite expects the test functions to be globals.
const { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it } = vitest;
Object.assign(globalThis, { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it });

let app: Awaited<ReturnType<typeof applicationWith>>;

const initializer = {
  checkpointerName: "rehydrating",
  beforeAllTimeout: 60_000,
  async beforeAll() {
    app = await applicationWith();
    await init(app.context);
  },
  createCheckpointer: () => app.wrapped,
  async destroyCheckpointer() {
    await app.context.db.query("delete from checkpoints; delete from checkpoint_blobs; delete from checkpoint_writes");
  },
};

validate(initializer);
deltaChannelHistoryTests(initializer);
