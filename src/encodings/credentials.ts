// Masks credentials in metadata. LangGraph copies a run's `configurable` into each checkpoint, keys and tokens too.

import { type Fields, field, isTagged, type Value } from "./value.js";

export const MASK = "‹masked›";

/** Passes over most keys cheaply. Every word below has one of these in it. */
const HINT = /key|auth|secret|pass|pwd|pat|cred|cookie|connection|token|bearer|jwt/i;
/** Tested on a key's words, in lower case and joined by `_`. It is the last word that says what a value is. */
const CREDENTIAL_KEY = new RegExp(
  `(${[
    "(api|access|secret|private|signing|encryption|subscription|account|master|license|service|app|auth|aes|role)_?keys?",
    "(openai|anthropic|gemini|google|azure|stripe|tavily|functions)_key",
    "authori[sz]ation|secrets?|pass_?(word|phrase)s?|passwd|credentials?|cookies?|connection_?string",
    "(access|refresh|auth|api|id|session|bearer)token|(access|refresh|auth|api|bearer|oauth)_tokens",
    "(^|_)(auth|bearer|jwt|pwd|pat|creds)",
  ].join("|")})(_(header|value|json|b64|base64|hash|\\d+))?$`,
);
/** These say so wherever they stand, as in `api_key_staging`, unless the last word makes it a fact about the key. */
const QUALIFIED_KEY = /(api_?key|secret_key|client_secret|access_token)_(?!(.*_)?(id|name|type|count|at|in|env|url)$)/;
const TOKEN_KEY = /(^|_)token(_(header|value|\d+))?$/;
const HARMLESS_TOKEN_KEY = /(^|_)(max|min|per|first|last|next|page|continuation|stop|start|end|eos|bos|pad)_token$/;
/** Credentials that give themselves away under any key. The groups hold what comes before one, which stays. */
const CREDENTIAL_TEXT = new RegExp(
  [
    /(^Bearer )[\w.~+/=-]+$/,
    /(:\/\/[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)/,
    /([?&](?:api[_-]?key|key|(?:access_)?token|password|sig|x-amz-(?:signature|security-token))=)[^\s&#"']+/,
    // The keys of OpenAI, Anthropic and Google, and a JSON Web Token.
    /(?<![\w-])(?:sk-(?=[\w-]{0,80}\w{20})[\w-]+|AIzaSy[\w-]{33}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "gi",
);
/** Python's saver keeps only simple values, so applications store the others as JSON text or as a `repr`. */
const QUOTED_KEY = /["']([\w-]{1,80})["'] ?: ?(["'[{])/g;
/** LangGraph's own, whose keys are the names of nodes and channels; and what a model itself wrote. */
const NOT_SETTINGS = new Set(["parents", "writes", "counters_since_delta_snapshot", "logprobs", "parsed", "arguments"]);
const HOLDS_VALUES = new Set(["map", "set", "instance"]);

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
  if (typeof value === "string") return maskQuotedFields(value).replace(CREDENTIAL_TEXT, `$1$2$3${MASK}`);
  if (typeof value !== "object" || value === null || (isTagged(value) && !HOLDS_VALUES.has(value.$type))) return value;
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

function maskQuotedFields(text: string): string {
  let [masked, done] = ["", 0];
  for (const { 0: start, 1: key = "", 2: opening = "", index } of text.matchAll(QUOTED_KEY)) {
    if (index < done || !isCredential(key, opening)) continue;
    const from = index + start.length - 1;
    masked += text.slice(done, from) + (/["']/.test(opening) ? `${opening}${MASK}${opening}` : `"${MASK}"`);
    done = endOfLiteral(text, from);
  }
  return masked + text.slice(done);
}

/** Where the string, list or object that begins at `from` ends. One that was cut short takes the rest of the text. */
function endOfLiteral(text: string, from: number): number {
  let [depth, quote] = [0, ""];
  for (let at = from; at < text.length; at++) {
    const character = text.charAt(at);
    if (character === "\\") at++;
    else if (quote !== "") quote = character === quote ? "" : quote;
    else if (`"'`.includes(character)) quote = character;
    else depth += Number("[{".includes(character)) - Number("]}".includes(character));
    if (depth === 0 && quote === "") return at + 1;
  }
  return text.length;
}

/** The value of one key of metadata, or of one label. */
function maskUnder(key: string, value: Value): Value {
  return isCredential(key, value) ? MASK : maskCredentials(value);
}

function isCredential(key: string, value: Value): boolean {
  if (value === null || value === "" || typeof value === "boolean" || !HINT.test(key)) return false;
  const words = key
    .slice(-80)
    .replace(/([a-z\d])([A-Z])/g, "$1_$2")
    .toLowerCase()
    .replace(/[^a-z\d]+/g, "_")
    .replace(/_$/, "");
  const isToken = typeof value !== "number" && TOKEN_KEY.test(words) && !HARMLESS_TOKEN_KEY.test(words);
  return isToken || CREDENTIAL_KEY.test(words) || QUALIFIED_KEY.test(words);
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

/** A selection as it is told to someone who did not make it. */
export function withMaskedFilter<T extends { where?: Record<string, string> | undefined }>(selection: T): T {
  return selection.where ? { ...selection, where: maskCredentials(selection.where) } : selection;
}

type LabelValues = Record<string, string[] | string | null>;
