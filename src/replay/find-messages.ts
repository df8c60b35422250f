// Tells the messages in a channel's value, or in a write, from its other data. It must also run in a browser.

import { asMessage } from "../encodings/messages.js";
import { isFields, isTagged, type Message, tagged, type Value } from "../encodings/value.js";
import { MESSAGES } from "./channels.js";

const messageByShorthand = new WeakMap<object, Message | undefined>();

/** As `asMessage`, but the same item gives the same object, which keeps comparing cheap. */
export function messageOf(item: Value): Message | undefined {
  if (typeof item !== "object" || item === null) return undefined;
  if (isTagged(item)) return item.$type === "message" ? item : undefined;
  if (!messageByShorthand.has(item)) messageByShorthand.set(item, asMessage(item));
  return messageByShorthand.get(item);
}

/** A write of messages is one or a list. Python stores the pair `("user", "text")` as a list too. */
export function itemsWritten(value: Value): Value[] {
  return Array.isArray(value) && !messageOf(value) ? value : [value];
}

/**
 * The value's items, each with its message if it is one. Other data can resemble a shorthand such as
 * `["system", "linux"]`, so outside `messages` those count only in a list of nothing else.
 */
export function itemsOf(value: Value, channel: string): { item: Value; message: Message | undefined }[] {
  const items = channel === MESSAGES || !Array.isArray(value) ? itemsWritten(value) : value;
  const isChat = channel === MESSAGES || items.every((item) => messageOf(item) || tagged(item, "repeat"));
  return items.map((item) => ({ item, message: isChat ? messageOf(item) : tagged(item, "message") }));
}

/** Like `itemsOf`, and also looks into the lists that an object holds, as in `{ chat: { turns: [...] } }`. */
export function itemsWithin(value: Value, channel: string): ReturnType<typeof itemsOf> {
  if (!isFields(value) || messageOf(value)) return itemsOf(value, channel);
  return Object.entries(value).flatMap(([key, part]) => (Array.isArray(part) ? itemsOf(part, key) : []));
}
