import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import * as library from "../../src/index.js";
import * as langgraph from "../../src/langgraph/index.js";

const read = (path: string) => readFileSync(new URL(`../../${path}`, import.meta.url), "utf8");
const words = (text: string) => text.trim().split(/\s+/).sort();

// Users' code relies on these. Add a name only on purpose, and never take one away.
const ERRORS = "ColdthreadError DamagedError NotReadyError RefusedError UnavailableError UsageError";
const PROMISED = `${ERRORS} KeyError NotFoundError loadSettings createContext
  init doctor stats plan archive forget drill runs restore rebuild reindex list show search replay extract verify
  placeHold releaseHold listHolds erase erasePending pendingErasures cancelErasure expire extend
  threads eraseAll cancelErasures erasureReceipt erasureReceipts
  listJournal verifyJournal publishJournal exportBundle openFolderSink verifyBundle report
  reclaim pause resume guardStatus setGuard runWorker archiveOnQueue restoreOnQueue searchOnQueue serve addToken listTokens revokeToken`;

test("the entry points export what is promised, and no more", () => {
  expect(Object.keys(library).sort()).toEqual(words(PROMISED));
  expect(Object.keys(langgraph).sort()).toEqual(words(`${ERRORS} RehydratingSaver rehydrating`));
});

test("docs/library.md names every export, types included", () => {
  const exported = [...read("src/index.ts").matchAll(/\{([^}]*)\}/g)].flatMap(([, names]) => names.match(/\w+/g));
  expect(exported).toEqual(expect.arrayContaining(words(PROMISED)));
  const page = read("docs/library.md");
  expect(exported.filter((name) => name !== "type" && !new RegExp(`\`(await )?${name}[\`(]`).test(page))).toEqual([]);
});
