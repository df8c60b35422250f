// Writes the references that are generated from the code. Usage: npm run docs
import { writeFileSync } from "node:fs";
import { commandReference } from "./command-reference.js";
import { settingsReference } from "./settings-reference.js";

for (const [file, text] of [commandReference(), ...settingsReference()]) writeFileSync(file, text);
