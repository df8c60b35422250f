// Shows decoded values as text for people. It must also run in a browser.

import { counted, printable } from "../base/text.js";
import { folded } from "../encodings/fold.js";
import { speakerOf } from "../encodings/message-parts.js";
import { isFields, isTagged, type Repeat, type Tagged, type UnreadableReason, type Value } from "../encodings/value.js";

export { isVector } from "../encodings/fold.js";

const LINE_WIDTH = 72;
const UNREADABLE: Record<UnreadableReason, string> = {
  pickle: "a Python pickle, not loaded",
  encrypted: "encrypted",
  "wrong-key": "encrypted with another key",
  malformed: "not decodable",
  "unknown-encoding": "in an unknown encoding",
  "too-deep": "nested too deeply to show",
  "too-large": "too large to show",
  "missing-blob": "not stored",
  "delta-channel": "not known: only its writes are stored",
};

/** A user's text as lines that cannot redraw or reorder what is around them. */
export function printableLines(text: string): string[] {
  return text.split(/\r?\n/).map((line) => line.split("\t").map(printable).join("\t"));
}

/** A value for a person to read: text as it is, files described, and the rest much like JSON. It is not yet escaped. */
export function showValue(value: Value): string {
  const shown = folded(value);
  return typeof shown === "string" && shown !== "" ? shown : showIndented(shown, "");
}

/** Shows an object with one field to a line. */
export function showFields(value: Value): string {
  const shown = folded(value);
  const fields = isFields(shown) && !Object.hasOwn(shown, "$class") ? Object.entries(shown) : [];
  const lines = fields.map(([key, part]) => `${showKey(key)}: ${showValue(part).replaceAll("\n", "\n  ")}`);
  return lines.join("\n") || showValue(value);
}

function showIndented(value: Value, indent: string): string {
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  const inner = indent.length < 20 ? `${indent}  ` : indent;
  if (Array.isArray(value))
    return enclose(
      "[",
      value.map((item) => showIndented(item, inner)),
      "]",
      indent,
    );
  if (isTagged(value)) return showTagged(value, indent, inner);
  const { $class, ...fields } = value;
  const parts = Object.entries(fields).map(([key, part]) => `${showKey(key)}: ${showIndented(part, inner)}`);
  return enclose(typeof $class === "string" ? `${$class} {` : "{", parts, "}", indent);
}

function showTagged(value: Tagged, indent: string, inner: string): string {
  const each = (items: Value[]): string[] => items.map((item) => showIndented(item, inner));
  switch (value.$type) {
    case "message": {
      const { $type, type, id, ...fields } = value;
      return `${speakerOf(value)} message ${showIndented(fields, indent)}`;
    }
    case "undefined":
      return "undefined";
    case "number":
    case "date":
      return value.text;
    case "bytes":
      return showValue(value);
    case "set":
      return enclose("set [", each(value.items), "]", indent);
    case "map":
      return enclose(
        "{",
        value.entries.map((entry) => each(entry).join(": ")),
        "}",
        indent,
      );
    case "instance":
      return enclose(`${value.class}(`, each(value.args), ")", indent);
    case "ndarray":
      return `‹numpy array of type ${value.dtype} and shape ${showIndented(value.shape, indent)}›`;
    case "repeat":
      return `‹${showRepeat(value)}›`;
    case "unreadable":
      return `‹${UNREADABLE[value.reason]}${value.encoding ? `, ${value.encoding}` : ""}›`;
  }
}

function showRepeat({ step, channel, count }: Repeat): string {
  return `${count === null ? channel : `${counted(count, "earlier item")} of ${channel}`}, as at step ${step}`;
}

function showKey(key: string): string {
  return /^\w+$/.test(key) ? key : JSON.stringify(key);
}

function enclose(open: string, parts: string[], close: string, indent: string): string {
  const width = parts.reduce((sum, part) => sum + part.length + 2, 0);
  if (width <= LINE_WIDTH || parts.every((part) => part.length < 24)) return `${open}${parts.join(", ")}${close}`;
  return `${open}\n${indent}  ${parts.join(`,\n${indent}  `)}\n${indent}${close}`;
}
