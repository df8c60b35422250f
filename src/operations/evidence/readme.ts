import { printable } from "../../text.js";
import { describeSelection, describeUnlabelled } from "../selection/wording.js";
import type { Manifest } from "./layout.js";

/** For whoever is handed the bundle, and has never heard of coldthread. */
export function readmeOf({
  bundle,
  createdAt,
  actor,
  case: caseName,
  signer,
  threads,
  omitted,
  selection,
  unlabelled,
}: Manifest): string {
  const several = (selection.schemas?.length ?? 0) > 1;
  const quote = (text: string): string => printable(JSON.stringify(text));
  return [
    `Evidence bundle ${bundle}`,
    `Exported by ${quote(actor)} at ${createdAt}${caseName === null ? "" : `, for case ${quote(caseName)}`}, with coldthread.`,
    `Asked for: ${describeSelection(selection)}.`,
    ...(selection.where
      ? [
          unlabelled > 0
            ? `${describeUnlabelled(unlabelled, selection.where)} None of them is in this bundle.`
            : "Every thread that could have matched had a value to judge it by.",
        ]
      : []),
    "",
    "Each conversation has a folder under threads/:",
    "  transcript.html  the conversation and every step of it; open it in a browser",
    "  transcript.txt   the same as plain text",
    "  journal.jsonl    who archived, restored, read, held or exported it, and when",
    "  *.tar.zst[.age]  the database rows that the transcripts were made from",
    "",
    "To check that no listed file has changed, run this in the bundle's folder:",
    "  sha256sum -c SHA256SUMS",
    ...(signer
      ? [
          "To check the signature, and then that its key is the one that the sender told you of:",
          "  openssl pkeyutl -verify -pubin -inkey signer.pem -rawin -in SHA256SUMS -sigfile SHA256SUMS.sig",
          "  openssl pkey -pubin -in signer.pem -outform DER | sha256sum",
        ]
      : ["The bundle is not signed. Ask the sender for the SHA-256 of SHA256SUMS, and compare it."]),
    "`coldthread verify --bundle .` also finds files that were added.",
    "",
    "Conversations:",
    ...threads.map(
      ({ folder, schema, threadId, complete }) =>
        `  ${folder}  ${quote(threadId)}${several ? ` in ${quote(schema)}` : ""}${complete ? "" : "  (transcript not complete)"}`,
    ),
    ...(omitted.length > 0 ? ["", "Asked for, but left out:"] : []),
    ...omitted.map(({ threadId, message }) => `  ${quote(threadId)}: ${printable(message)}`),
    "",
  ].join("\n");
}
