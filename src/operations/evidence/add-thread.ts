import type { ArchiveRecord } from "../../catalog/archives.js";
import { canonicalJson, JOURNAL_PAGE, type SealedEntry } from "../../catalog/journal-chain.js";
import { findEntries } from "../../catalog/journal-listing.js";
import { DamagedError } from "../../errors.js";
import type { Context } from "../context.js";
import { markIfDamaged } from "../reading/read-pinned.js";
import type { BundleWriter } from "./bundle-writer.js";
import type { Evidence } from "./gather.js";

/** Returns the names of its archive files, oldest first. */
export async function addThread(
  context: Context,
  writer: BundleWriter,
  folder: string,
  { archives, live, html, text }: Evidence,
  digest: string,
): Promise<string[]> {
  const names: string[] = [];
  for (const archive of archives) {
    const name = `generation-${archive.generation}.tar.zst${archive.key.endsWith(".age") ? ".age" : ""}`;
    await addStored(context, writer, `${folder}/${name}`, archive).catch(async (error: unknown) => {
      if (error instanceof DamagedError) await markIfDamaged(context, archive, error);
      throw error;
    });
    names.push(name);
  }
  if (live) {
    await writer.addWhole(`${folder}/live.tar.zst`, live);
    names.push("live.tar.zst");
  }
  await writer.addWhole(`${folder}/transcript.html`, html);
  await writer.addWhole(`${folder}/transcript.txt`, text);
  const lines: string[] = [];
  for (let page: SealedEntry[] | undefined; !page || page.length === JOURNAL_PAGE; ) {
    page = await findEntries(context.db, { digests: [digest] }, { after: page?.at(-1)?.seq, limit: JOURNAL_PAGE });
    lines.push(...page.map((entry) => `${canonicalJson(entry)}\n`));
  }
  await writer.addWhole(`${folder}/journal.jsonl`, lines.join(""));
  return names;
}

/** Byte for byte, so that its SHA-256 is the one in the journal. */
async function addStored(context: Context, writer: BundleWriter, name: string, archive: ArchiveRecord): Promise<void> {
  const changed = new DamagedError(`${archive.key} changed or went away during the export`, {
    hint: "Run `coldthread verify`, then export again.",
  });
  async function* body(): AsyncGenerator<Uint8Array> {
    let left = archive.storedBytes;
    for await (const chunk of (await (await context.store()).download(archive))?.body ?? []) {
      left -= chunk.length;
      if (left < 0) break;
      yield chunk;
    }
    if (left !== 0) throw changed;
  }
  if ((await writer.add(name, archive.storedBytes, body())) !== archive.sha256) throw changed;
}
