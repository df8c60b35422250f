import type { Program } from "../../../src/sandbox/programs.js";

export const CHROMIUM: Program = {
  name: "Chromium",
  executables: ["chromium"],
  variable: "SANDBOX_CHROMIUM_BIN",
  apt: "chromium",
  brew: "chromium",
};
