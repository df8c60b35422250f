import type { Program } from "../../../scripts/installers/programs.js";

export const CHROMIUM: Program = {
  name: "Chromium",
  executables: ["chromium"],
  variable: "SANDBOX_CHROMIUM_BIN",
  apt: "chromium",
  brew: "chromium",
};
