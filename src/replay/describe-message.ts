// Puts one message into words, for the terminal, the HTML file and the console. It must also run in a browser.

import { type Attachment, describeAttachment, inertPictureUrl, withoutBase64 } from "../encodings/attachments.js";
import { attachmentsIn } from "../encodings/fold.js";
import { type Call, type MessagePart, messageParts, middlewareOf, speakerOf } from "../encodings/message-parts.js";
import { entriesOf, type Message, tagged, textField, type Value } from "../encodings/value.js";
import { showValue } from "./plain-text.js";

/** One labelled piece of a transcript. Neither `label` nor `text` is escaped yet. */
export interface TranscriptEntry {
  tone: "human" | "ai" | "tool" | "system" | "question" | "answer" | "error" | "data" | "removed" | "note";
  label: string;
  text: string;
  /** Part of a message that was not addressed to its reader, such as reasoning. */
  aside?: true;
  /** The stored files that `text` describes. */
  attachments?: Attachment[];
}

type Heading = Pick<TranscriptEntry, "tone" | "label">;

const SPEAKERS = new Map<string, Heading>([
  ["human", { tone: "human", label: "User" }],
  ["ai", { tone: "ai", label: "Assistant" }],
  ["tool", { tone: "tool", label: "Tool result" }],
  ["function", { tone: "tool", label: "Tool result" }],
  ["system", { tone: "system", label: "System" }],
  ["summary", { tone: "system", label: "Summary" }],
]);
const REMARKS: Partial<Record<MessagePart["kind"], string>> = {
  refusal: "refusal",
  transcript: "spoken",
  reasoning: "reasoning",
  source: "source",
  artifact: "artifact",
};
const ASIDES = new Set<MessagePart["kind"]>(["reasoning", "source", "artifact"]);

export function messageEntries(message: Message): TranscriptEntry[] {
  if (message.type === "remove") return [{ tone: "removed", label: "Remove message", text: message.id ?? "" }];
  const entries: TranscriptEntry[] = [];
  const callNames = new Map<string | null, string>();
  let open: TranscriptEntry | undefined;
  for (const part of messageParts(message)) {
    if (part.kind === "call") {
      callNames.set(part.call.id, part.call.name);
      entries.push(callEntry(part.call));
    } else if (part.kind === "result") {
      const label = withRemarks("Tool result", [callNames.get(part.callId), "built-in"]);
      entries.push(valueEntry({ tone: "tool", label }, part.value));
    } else {
      const entry = partEntry(headingOf(message, REMARKS[part.kind]), part);
      // Words and the files among them are one utterance.
      if (open && open === entries.at(-1) && open.label === entry.label) extend(open, entry);
      else {
        open = ASIDES.has(part.kind) ? { ...entry, aside: true } : entry;
        entries.push(open);
      }
    }
  }
  return entries.length > 0 ? entries : [{ ...headingOf(message), text: "‹empty›" }];
}

/** Any value under a heading, with the files that it holds. */
export function valueEntry(heading: Heading, value: Value): TranscriptEntry {
  const attachments = attachmentsIn(value);
  return { ...heading, text: showValue(value), ...(attachments.length > 0 && { attachments }) };
}

/** As `valueEntry`, but a summary among the value's fields is told as one. Deep Agents keep theirs outside the messages. */
export function entriesWithSummary(heading: Heading, value: Value): TranscriptEntry[] {
  const fields = entriesOf(value);
  for (const [key, part] of fields) {
    const message = tagged(part, "message");
    if (message && speakerOf(message) === "summary")
      return [...messageEntries(message), valueEntry(heading, Object.fromEntries(fields.filter(([at]) => at !== key)))];
  }
  return [valueEntry(heading, value)];
}

/** Those of the entry's files that a page may show as they are. */
export function picturesOf({ attachments = [] }: TranscriptEntry): { url: string; description: string }[] {
  return attachments.flatMap((attachment) => {
    const url = inertPictureUrl(attachment);
    return url === undefined ? [] : { url, description: describeAttachment(attachment) };
  });
}

function partEntry(heading: Heading, part: Exclude<MessagePart, { kind: "call" }>): TranscriptEntry {
  if ("text" in part) return { ...heading, text: part.text };
  if ("value" in part) return valueEntry(heading, part.value);
  return { ...heading, text: describeAttachment(part.attachment), attachments: [part.attachment] };
}

function extend(entry: TranscriptEntry, { text, attachments = [] }: TranscriptEntry): void {
  entry.text += `\n${text}`;
  for (const attachment of attachments) {
    entry.attachments ??= [];
    entry.attachments.push(attachment);
  }
}

function headingOf(message: Message, remark?: string): Heading {
  const speaker = speakerOf(message);
  const { tone, label } = SPEAKERS.get(speaker) ?? { tone: "system", label: `Message (${speaker})` };
  const failed = textField(message.extra, "status") === "error";
  // A summary without a mark is known by words that a user could also type.
  const origin = speaker === "summary" ? !middlewareOf(message) && "by its wording" : middlewareOf(message);
  const remarks = [message.name === origin ? undefined : message.name, origin, failed && "failed", remark];
  return { tone: failed ? "error" : tone, label: withRemarks(label, remarks) };
}

function callEntry({ name, args, malformed, builtIn }: Call): TranscriptEntry {
  const label = withRemarks("Tool call", [malformed && "malformed", builtIn && "built-in"]);
  const entry = valueEntry({ tone: malformed ? "error" : "tool", label }, args);
  const error = malformed?.error ? `\n${showValue(malformed.error)}` : "";
  return { ...entry, text: `${withoutBase64(name)} ${entry.text}${error}` };
}

function withRemarks(label: string, remarks: (string | false | undefined)[]): string {
  const given = remarks.filter(Boolean);
  return given.length > 0 ? withoutBase64(`${label} (${given.join(", ")})`) : label;
}
