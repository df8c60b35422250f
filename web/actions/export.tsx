import type { ComponentChildren } from "preact";
import { counted } from "../../src/base/text.js";
import { type Bundle, readBundle } from "../api/bundle.js";
import { fetchFile, save } from "../api/client.js";
import { sentence } from "../format.js";
import type { PersonSelection, Selection } from "../selection.js";
import { Facts } from "../ui/parts.js";
import { Name } from "../ui/text.js";
import { type Address, describeUnlabelled, InSchema } from "../ui/threads.js";
import type { Action, Outcome } from "./dialog.js";
import { Chosen, Some } from "./parts.js";

export function exportThread({ schema, threadId }: Address): Action {
  return exportAction(
    { schema, threadIds: [threadId] },
    <>
      Downloads one file with the archives of <Name text={threadId} />, a transcript to read, its journal entries, and
      checksums. The file holds the whole conversation, and a later erasure cannot reach it.
    </>,
  );
}

export function exportPerson(selection: PersonSelection): Action {
  return exportAction(
    selection,
    <>
      Downloads one file with <Chosen selection={selection} />: for each its archives, a transcript to read, and its
      journal entries. Each conversation is there whole, with what other people said in it. A later erasure cannot reach
      the file.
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
    async run({ grounds }) {
      const { file, content } = await fetchFile("export", { body: { ...selection, ...grounds } });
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
      <Some title="Left out" items={omitted}>
        {({ threadId, schema, message }) => (
          <>
            <Name text={threadId} />
            <InSchema schema={schema} />
            <div class="muted fine">
              <Name text={sentence(message)} />
            </div>
          </>
        )}
      </Some>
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
