// Masks credentials in metadata. LangGraph copies a run's `configurable` into each checkpoint, keys and tokens too.

import { type Fields, field, isTagged, type Value } from "./value.js";

export const MASK = "‹masked›";

/** Tested on a key's words, in lower case and joined by `_`. It is the last word that says what a value is. */
const CREDENTIAL_KEY = new RegExp(
  `(${[
    "(api|access|secret|private|signing|encryption|subscription|account|master|license|service|app|auth|aes|role)_?keys?",
    "(openai|anthropic|gemini|google|azure|stripe|tavily|functions)_key",
    "authori[sz]ation|secrets?|pass_?(word|phrase)s?|passwd|credentials?|cookies?|connection_?string",
    "(access|refresh|auth|api|id|session|bearer)token|(access|refresh|auth|api|bearer|oauth)_tokens",
    "(^|_)(auth|bearer|jwt|pwd|pat|creds)",
  ].join("|")})(_(header|value|json|b64|base64|\\d+))?$`,
);
const TOKEN_KEY = /(^|_)token(_(header|value|\d+))?$/;
const HARMLESS_TOKEN_KEY = /(^|_)(max|min|per|first|last|next|page|continuation|stop|start|end|eos|bos|pad)_token$/;
/** Credentials that give themselves away under any key: an HTTP scheme's, and a password or key in a URL. */
const CREDENTIAL_TEXT =
  /(^Bearer )[\w.~+/=-]{8,}$|(:\/\/[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)|([?&](?:api[_-]?key|key|(?:access_)?token|password|sig)=)[^\s&#]+/gi;
/** Their keys are the names of nodes and channels, or a model's own tokens. */
const NOT_SETTINGS = new Set(["parents", "counters_since_delta_snapshot", "logprobs", "parsed"]);

/** The names under which messages, documents, requests and a run's configuration keep their metadata. */
const METADATA_KEY = /^(\w*metadata|additional_kwargs|config|configurable|\w*headers)$/i;

/** The value of a field or a channel, masked if its name says that it is metadata. */
export function maskIfMetadata(name: Value, value: Value): Value {
  return typeof value === "object" && typeof name === "string" && METADATA_KEY.test(name)
    ? maskCredentials(value)
    : value;
}

/** The metadata with each credential masked, at any depth. A part that has none stays the same object. */
export function maskCredentials(value: Value): Value {
  if (typeof value === "string") return value.replace(CREDENTIAL_TEXT, `$1$2$3${MASK}`);
  if (typeof value !== "object" || value === null || (isTagged(value) && value.$type === "bytes")) return value;
  if (Array.isArray(value)) {
    // Headers, and the entries of a `map`, are pairs.
    const name = value.length === 2 && typeof value[0] === "string" ? value[0] : "";
    const items = value.map((item, at) => (at === 1 ? maskUnder(name, item) : maskCredentials(item)));
    return items.every((item, at) => item === value[at]) ? value : items;
  }
  const name = field(value, "name") ?? field(value, "key");
  const entries = Object.entries(value as Fields).map(([key, part]): [string, Value] => [
    key,
    NOT_SETTINGS.has(key) ? part : maskUnder(key === "value" && typeof name === "string" ? name : key, part),
  ]);
  return entries.every(([key, part]) => part === (value as Fields)[key]) ? value : Object.fromEntries(entries);
}

/** The value of one key of metadata, or of one label. */
function maskUnder(key: string, value: Value): Value {
  if (value === null || value === "" || typeof value === "boolean") return value;
  const words = key
    .slice(-80)
    .replace(/([a-z\d])([A-Z])/g, "$1_$2")
    .toLowerCase()
    .replace(/[^a-z\d]+/g, "_")
    .replace(/_$/, "");
  const isToken = typeof value !== "number" && TOKEN_KEY.test(words) && !HARMLESS_TOKEN_KEY.test(words);
  return isToken || CREDENTIAL_KEY.test(words) ? MASK : maskCredentials(value);
}

/** A thread or an archive as it is shown. A label is a key of metadata, so it can be a credential too. */
export function withMaskedLabels<T extends Record<"labels" | "owners" | "metadata", LabelValues>>(labelled: T): T {
  const mask = (values: LabelValues): Fields =>
    Object.fromEntries(
      Object.entries(values).map(([key, value]) => [
        key,
        Array.isArray(value) ? value.map((each) => maskUnder(key, each)) : maskUnder(key, value),
      ]),
    );
  const { labels, owners, metadata } = labelled;
  return { ...labelled, labels: mask(labels), owners: mask(owners), metadata: mask(metadata) };
}

type LabelValues = Record<string, string[] | string | null>;
