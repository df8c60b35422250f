import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import type { ComponentChildren } from "preact";
import { counted } from "../../src/base/text.js";
import { ApiError, fetchFile, save } from "../base/client.js";
import type { PersonSelection, Selection } from "../base/selection.js";
import { Facts } from "../ui/parts.js";
import { UserText } from "../ui/text.js";
import { describeUnlabelled, FailedThreads, SelectionText, type ThreadName } from "../ui/threads.js";
import type { Action, Outcome } from "./dialog.js";

export function exportThread({ schema, threadId }: ThreadName): Action {
  return exportAction(
    { schema, threadIds: [threadId] },
    <>
      Downloads one file with the archives of <UserText text={threadId} />, a transcript to read, its journal entries,
      and checksums. The file holds the whole conversation, and a later erasure cannot reach it.
    </>,
  );
}

export function exportPerson(selection: PersonSelection): Action {
  return exportAction(
    selection,
    <>
      Downloads one file with <SelectionText selection={selection} />: for each its archives, a transcript to read, and
      its journal entries. Each conversation is there whole, with what other people said in it. A later erasure cannot
      reach the file.
    </>,
  );
}

function exportAction(selection: Selection, about: ComponentChildren): Action {
  return {
    label: "Export evidence",
    icon: "download",
    needs: "export",
    title: "Export evidence",
    about,
    confirm: "Download",
    async run({ reasonAndCase }) {
      const { file, content } = await fetchFile("export", { body: { ...selection, ...reasonAndCase } });
      const bundle = await readBundle(content);
      save(file, content);
      return outcomeOf(file, bundle);
    },
  };
}

function outcomeOf(file: string, { sha256, manifest }: Bundle): Outcome {
  const { threads, omitted, unlabelled, signer, selection } = manifest;
  const incomplete = threads.filter(({ complete }) => !complete).length;
  const doubt = selection.where && (unlabelled > 0 ? describeUnlabelled(unlabelled, selection.where) : "None");
  const body = (
    <>
      <div class="receipt">
        <Facts
          facts={[
            ["Exported", counted(threads.length, "thread")],
            ["Left out", omitted.length > 0 ? `${counted(omitted.length, "thread")} that could not be read` : "None"],
            ["Unlabelled", doubt],
            ["Not complete", incomplete > 0 && `${counted(incomplete, "transcript")}, each marked so`],
            ["SHA-256", <code key="sum">{sha256}</code>],
            ["Signed by key", signer && <code key="signer">{signer}</code>],
          ]}
        />
      </div>
      <FailedThreads title="Left out" threads={omitted} />
      <p class="muted fine">
        The SHA-256 is that of the bundle's SHA256SUMS file, and stands for all of it. Give it to the recipient by
        another way than the file, so that they can tell that nothing was changed. The journal has it too.
      </p>
    </>
  );
  const text = `Look for ${file} among your downloads.`;
  if (omitted.length > 0) return { tone: "bad", title: "The evidence is ready, but threads are missing", text, body };
  if (unlabelled + incomplete > 0)
    return { tone: "warn", title: "The evidence is ready, but may not be all there is", text, body };
  return { tone: "good", title: "The evidence is ready", text, body };
}

interface Bundle {
  /** Of `SHA256SUMS`, as in the journal. */
  sha256: string;
  /** What the console shows of `manifest.json`. */
  manifest: {
    selection: Selection;
    threads: { complete: boolean }[];
    omitted: { schema: string; threadId: string; message: string }[];
    unlabelled: number;
    signer: string | null;
  };
}

const BLOCK = 512;
/** Each read of a blob is slow, so one takes in many headers. */
const WINDOW = 1024 * 1024;

/**
 * Reads a bundle's manifest and checksum from the very bytes that are saved. No response header could carry them, since
 * the server knows them only once the stream has ended. The browser's own SHA-256 is missing on a page without HTTPS.
 */
async function readBundle(tar: Blob): Promise<Bundle> {
  const files = await filesOf(tar);
  const [sums, manifest] = [files.get("SHA256SUMS"), files.get("manifest.json")];
  if (!sums || !manifest) throw new ApiError("failed", "The download is not whole, so nothing was saved. Try again.");
  return { sha256: bytesToHex(sha256(await bytesOf(sums))), manifest: JSON.parse(await manifest.text()) };
}

/** Only for the server's own tar files, which have short names and plain files. */
export async function filesOf(tar: Blob): Promise<Map<string, Blob>> {
  const files = new Map<string, Blob>();
  const decoder = new TextDecoder();
  let read = { from: 0, bytes: new Uint8Array() };
  for (let at = 0; at + BLOCK <= tar.size; ) {
    if (at + BLOCK > read.from + read.bytes.length)
      read = { from: at, bytes: await bytesOf(tar.slice(at, at + WINDOW)) };
    const header = read.bytes.subarray(at - read.from);
    const [name = ""] = decoder.decode(header.subarray(0, 100)).split("\0");
    if (name === "") return files;
    const size = Number.parseInt(decoder.decode(header.subarray(124, 136)), 8);
    files.set(name, tar.slice(at + BLOCK, at + BLOCK + size));
    at += BLOCK + Math.ceil(size / BLOCK) * BLOCK;
  }
  // Without its closing blocks the last file may be cut short.
  return new Map();
}

async function bytesOf(blob: Blob): Promise<Uint8Array<ArrayBuffer>> {
  return new Uint8Array(await blob.arrayBuffer());
}
