import { expect, test } from "vitest";
import { buildReplay } from "../../src/replay/build.js";
import { describeSteps } from "../../src/replay/describe-steps.js";
import { finderOf } from "../../src/replay/search-text.js";
import { onCleanup } from "../support/cleanup.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { connect, readRows, searchRows } from "./reading.js";

test.each(CORPUS_NAMES)("%s: each message that the runtime reports is found, at a step that shows it", async (name) => {
  const db = connect((await loadCorpus(name)).url);
  onCleanup(() => db.close());
  let sought = 0;
  for (const { schema, thread_id, aes_key_utf8, scenario, messages, traits } of expectedThreads(name)) {
    if (schema !== "public" || traits.includes("pickle") || !messages?.length) continue;
    const rows = await readRows(db, schema, thread_id);
    const options = { aesKey: aes_key_utf8, schema, threadId: thread_id };
    const steps = describeSteps(buildReplay(rows, options));
    for (const { content } of [...messages.slice(0, 3), ...messages.slice(3).slice(-3)]) {
      const text = typeof content === "string" && /^[\p{L}\p{N} ,.?']{8,60}/u.exec(content)?.[0];
      if (!text) continue;
      const find = finderOf(text);
      const first = steps.find(({ entries }) => entries.some((entry) => find(entry.text).length > 0))?.step;
      const { matches } = searchRows(rows, text, { ...options, limit: 1 });
      expect(matches, `${scenario}: ${text}`).toMatchObject([{ step: first.number, checkpointId: first.checkpointId }]);
      sought++;
    }
  }
  expect(sought).toBeGreaterThan(30);
});
