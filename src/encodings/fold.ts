// Puts a short description in place of what nobody can read: files, signatures and vectors. It must also run in a browser.

import {
  type Attachment,
  attachmentOf,
  describeAttachment,
  otherFields,
  splitAtBase64,
  withoutBase64,
} from "./attachments.js";
import { type Fields, isFields, isTagged, tagged, type Value } from "./value.js";

const SIGNATURE_KEY = /signatures?_*$|^encrypted_?(content|index)$|^redacted_?content$/i;
const SIGNATURE = /^[\w+/-]{40}[\w+/=-]*$/;
const NUMBER_LIST = /\[[\d.,eE \n-]{128}[\d.,eE \n-]*\]/g;
const MIN_VECTOR = { ofUnitLength: 32, any: 256 };

const foldedValues = new WeakMap<object, Value>();

/** The value as people read and search it. A part with nothing to fold stays the same object. */
export function folded(value: Value): Value {
  if (typeof value === "string") return foldedText(value);
  if (typeof value !== "object" || value === null) return value;
  let result = foldedValues.get(value);
  if (result === undefined) {
    result = foldObject(value);
    foldedValues.set(value, result);
  }
  return result;
}

/** A tool's result is often JSON as text, vectors and all. */
export function foldedText(text: string): string {
  return withoutBase64(text).replace(NUMBER_LIST, (list) => {
    const numbers = list.slice(1, -1).split(",").map(Number);
    return !numbers.includes(Number.NaN) && isVector(numbers) ? describeVector(numbers) : list;
  });
}

function describeVector(numbers: Value[]): string {
  return `‹vector of ${numbers.length.toLocaleString("en-US")} numbers›`;
}

function foldObject(value: Extract<Value, object>): Value {
  if (Array.isArray(value)) {
    if (isVector(value)) return describeVector(value);
    const items = value.map(folded);
    return items.every((item, at) => item === value[at]) ? value : items;
  }
  const attachment = wholeAttachment(value);
  if (attachment) return describeAttachment(attachment);
  const entries = Object.entries(value as Fields).map(([key, part]): [string, Value] => [
    key,
    typeof part === "string" && SIGNATURE_KEY.test(key) && SIGNATURE.test(part) ? "‹signature›" : folded(part),
  ]);
  return entries.every(([key, part]) => part === (value as Fields)[key]) ? value : Object.fromEntries(entries);
}

/** An embedding, as opposed to a list of amounts or ids. */
export function isVector(value: Value): boolean {
  if (!Array.isArray(value) || value.length < MIN_VECTOR.ofUnitLength) return false;
  if (!value.every((item) => typeof item === "number") || value.every(Number.isInteger)) return false;
  return value.length >= MIN_VECTOR.any || value.every((item) => Math.abs(item) <= 1);
}

/** An application's own record may resemble a block, and its other fields must still be read. */
function wholeAttachment(value: Value): Attachment | undefined {
  const attachment = attachmentOf(value);
  return attachment?.base64 !== undefined && otherFields(value).length === 0 ? attachment : undefined;
}

/** The stored pictures and files anywhere in a value. */
export function attachmentsIn(value: Value): Attachment[] {
  if (typeof value === "string") return splitAtBase64(value).filter((piece) => typeof piece !== "string");
  if (typeof value !== "object" || value === null || folded(value) === value) return [];
  const attachment = wholeAttachment(value);
  return attachment ? [attachment] : Object.values(value as Fields).flatMap(attachmentsIn);
}

/** A value as ordinary JSON, for a program that knows no `$type`. Files are described, and all else is kept. */
export function plainJson(value: Value): Value {
  if (typeof value === "string") return withoutBase64(value);
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(plainJson);
  const attachment = wholeAttachment(value);
  if (attachment) return describeAttachment(attachment);
  if (tagged(value, "undefined")) return null;
  if (isTagged(value)) {
    if (value.$type === "number" || value.$type === "date") return value.text;
    if (value.$type === "set") return value.items.map(plainJson);
    if (value.$type === "map" && value.entries.every(([key]) => typeof key !== "object"))
      return Object.fromEntries(value.entries.map(([key, part]) => [String(key), plainJson(part)]));
  }
  const entries = Object.entries(value as Fields).filter(([key]) => key !== "$class" || !isFields(value));
  return Object.fromEntries(entries.map(([key, part]) => [key, plainJson(part)]));
}
