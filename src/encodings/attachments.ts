// Recognises pictures and files among decoded values and inside texts. It must also run in a browser.

import { entriesOf, field, isFields, tagged, textField, type Value } from "./value.js";

/** A picture or a file. It is either stored, as `base64`, or only referred to, by `location`. */
export interface Attachment {
  kind: "picture" | "audio" | "video" | "file" | "binary data";
  mediaType?: string | undefined;
  name?: string | undefined;
  base64?: string | undefined;
  /** A URL, or a provider's id for the file. Nothing ever fetches it. */
  location?: string | undefined;
}

/** How files begin, in base64. */
const FILE_BEGINNINGS: [RegExp, string][] = [
  [/^iVBORw0KGg/, "image/png"],
  [/^[/_]9j[/_]/, "image/jpeg"],
  [/^R0lGOD[dl]h/, "image/gif"],
  [/^UklGR.{6}XRUJQ/, "image/webp"],
  [/^UklGR.{6}XQVZF/, "audio/wav"],
  [/^SUQz[AB]/, "audio/mpeg"],
  [/^JVBERi0/, "application/pdf"],
  [/^UEsDB/, "application/zip"],
  [/^PHN2Z[yz]/, "image/svg+xml"],
];
const INERT_PICTURES = new Set(["image/png", "image/jpeg", "image/gif", "image/webp"]);

const KIND_OF_BLOCK = new Map<string, Attachment["kind"]>([
  ["image", "picture"],
  ["image_url", "picture"],
  ["input_image", "picture"],
  ["image_generation_call", "picture"],
  ["computer_screenshot", "picture"],
  ["audio", "audio"],
  ["input_audio", "audio"],
  ["video", "video"],
  ["video_url", "video"],
  ...[
    "file",
    "input_file",
    "document",
    "text-plain",
    "media",
    "inlineData",
    "inline_data",
    "fileData",
    "file_data",
  ].map((type): [string, "file"] => [type, "file"]),
]);
/** Where LangChain and each provider put the facts of a file: in the block, or in an object that it holds. */
const KEYS = {
  inner: ["source", "s3Location", "metadata", "extras"],
  data: ["base64", "data", "bytes", "file_data", "result"],
  location: ["url", "image_url", "file_url", "file_uri", "fileUri", "uri", "file_id", "fileId"],
  mediaType: ["mime_type", "mimeType", "media_type", "mediaType"],
  format: ["format", "output_format"],
  name: ["filename", "name", "title"],
};

const DATA_URL = String.raw`data:([\w.+-]{1,60}/[\w.+-]{1,100})?(?:;[\w.+-]{1,40}=[\w.+%-]{1,200}){0,4};base64,`;
const WHOLE_DATA_URL = new RegExp(`^${DATA_URL}`, "i");
const MIN_RUN = 60;
/** The start of a data URL, or of a run of characters that is longer than any word. */
const ENCODED_START = new RegExp(`${DATA_URL}|(?<![\\w+/-])(?=[\\w+/-]{${MIN_RUN}})`, "gi");
const IS_BASE64 = Array.from({ length: 128 }, (_, code) => /[\w+/-]/.test(String.fromCharCode(code)));
const NOT_BASE64 = /[^\w+/-]/g;
/** Without a data URL or a known beginning, a shorter run is more likely an id that someone will look for. */
const MIN_UNMARKED_LENGTH = 256;
const MIN_WRAPPED_LINE = 60;
/** Fewer numbers under the keys 0, 1, 2 are more likely counts, such as one for each minute. */
const MIN_INDEXED_BYTES = 64;

/** The picture or file that a content block, a data URL or stored bytes stand for. */
export function attachmentOf(value: Value): Attachment | undefined {
  const bytes = bytesAsBase64(value);
  if (bytes !== undefined) return stored(bytes, "binary data");
  if (typeof value === "string") {
    const [only, ...others] = WHOLE_DATA_URL.test(value) ? splitAtBase64(value) : [];
    return typeof only === "object" && others.length === 0 ? only : undefined;
  }
  if (!isFields(value)) return undefined;
  // Bedrock's and Gemini's own blocks have no `type`, only one key that names it.
  const keys = Object.keys(value);
  const type = textField(value, "type") ?? (keys.length === 1 && isFields(field(value, keys[0] ?? "")) ? keys[0] : "");
  const kind = KIND_OF_BLOCK.get(type ?? "");
  return kind && attachmentOfBlock(value, type ?? "", kind);
}

function bytesAsBase64(value: Value): string | undefined {
  const numbers = byteNumbers(value);
  if (!numbers) return tagged(value, "bytes")?.base64;
  return btoa(numbers.map((byte) => String.fromCharCode(byte)).join(""));
}

function isBytes(value: Value): boolean {
  return tagged(value, "bytes") !== undefined || byteNumbers(value) !== undefined;
}

/** Within a message, JavaScript stores a Uint8Array as `{"0": 137, ...}`, and a Buffer as `{type, data}`. */
function byteNumbers(value: Value): number[] | undefined {
  if (!isFields(value)) return undefined;
  const isIndexed = field(value, "0") !== undefined && field(value, String(MIN_INDEXED_BYTES - 1)) !== undefined;
  const items = isIndexed ? Object.values(value) : field(value, "type") === "Buffer" && field(value, "data");
  if (!Array.isArray(items) || (isIndexed && field(value, String(items.length - 1)) === undefined)) return undefined;
  return items.every((item): item is number => typeof item === "number" && (item & 0xff) === item) ? items : undefined;
}

function attachmentOfBlock(block: Value, type: string, kind: Attachment["kind"]): Attachment | undefined {
  const holders = [block, field(block, type)];
  for (let at = 0; at < holders.length && at < 8; at++)
    holders.push(...KEYS.inner.flatMap((key) => [field(holders[at], key)].filter(isFields)));
  const all = (keys: string[]): Value[] => holders.flatMap((holder) => keys.map((key) => field(holder, key) ?? null));
  const text = (keys: string[]): string | undefined =>
    all(keys).find((found): found is string => typeof found === "string" && found !== "");

  // A document given as text is read, not described.
  if (holders.some((holder) => [field(holder, "type"), field(holder, "source_type")].includes("text"))) return;
  const format = text(KEYS.format);
  const family = { picture: "image", audio: "audio", video: "video" }[kind as string];
  const mediaType = text(KEYS.mediaType) ?? (format && family ? `${family}/${format}` : format);
  const name = text(KEYS.name);
  for (const source of all([...KEYS.data, ...KEYS.location])) {
    const found = typeof source === "string" || isBytes(source) ? attachmentOf(source) : undefined;
    if (found?.base64 !== undefined) return { ...stored(found.base64, kind, found.mediaType ?? mediaType), name };
  }
  const data = text(KEYS.data);
  // A single word would pass for base64, so something else must say that it is.
  const isEncoded = data !== undefined && (mediaType || actualType(data) || data.length >= MIN_UNMARKED_LENGTH);
  if (isEncoded && !/[^\w+/=\r\n-]/.test(data)) return { ...stored(data, kind, mediaType), name };
  const location = text(KEYS.location) ?? (field(block, "source_type") === "id" ? textField(block, "id") : undefined);
  if (location === undefined) return undefined;
  const plainUrl = /^data:([^;,]{0,100})[^,]{0,100},/i.exec(location);
  if (!plainUrl) return { kind: kindOf(mediaType) ?? kind, mediaType, name, location };
  return { ...stored(percentToBase64(location.slice(plainUrl[0].length)), kind, plainUrl[1]), name };
}

function percentToBase64(text: string): string {
  const byte = (_: string, hex?: string): string => (hex ? String.fromCharCode(Number.parseInt(hex, 16)) : "?");
  return btoa(text.replace(/%([\da-f]{2})|[^ -~]/gi, byte));
}

/** The fields of a block that its description does not account for. */
export function otherFields(block: Value): [string, Value][] {
  return isBytes(block) ? [] : entriesOf(block).filter(([key]) => !BLOCK_KEYS.has(key));
}

const BLOCK_KEYS = new Set([
  ...Object.values(KEYS).flat(),
  ...KIND_OF_BLOCK.keys(),
  ...["type", "source_type", "id", "index", "detail", "cache_control"],
]);

/** What the bytes are counts for more than what the sender called them. */
function stored(data: string, kind: Attachment["kind"], claimedType?: string): Attachment {
  const base64 = data.includes("\n") || data.includes("\\") ? data.replace(/\r?\n|(?:\\r)?\\n/g, "") : data;
  const actual = actualType(base64);
  const mediaType = actual === "application/zip" ? (claimedType ?? actual) : (actual ?? claimedType);
  return { kind: kindOf(mediaType) ?? kind, mediaType, base64 };
}

function actualType(base64: string): string | undefined {
  const start = base64.slice(0, 20);
  return FILE_BEGINNINGS.find(([beginning]) => beginning.test(start))?.[1];
}

function kindOf(mediaType: string | undefined): Attachment["kind"] | undefined {
  if (mediaType === undefined) return undefined;
  if (mediaType.startsWith("image/")) return "picture";
  return mediaType.startsWith("audio/") ? "audio" : mediaType.startsWith("video/") ? "video" : "file";
}

/** Such as "‹picture receipt.png, image/png, 1,204 bytes›". */
export function describeAttachment({ kind, mediaType, name, base64, location }: Attachment): string {
  const padding = base64?.endsWith("==") ? 2 : Number(base64?.endsWith("="));
  const bytes = base64 === undefined ? undefined : Math.max(Math.floor(((base64.length - padding) * 3) / 4), 0);
  const size = bytes === undefined ? `not stored: ${location}` : `${bytes.toLocaleString("en-US")} bytes`;
  return withoutBase64(`‹${[name ? `${kind} ${name}` : kind, mediaType ?? [], size].flat().join(", ")}›`);
}

/**
 * A data URL for a stored picture whose own bytes say that it is a plain raster image. There is none for SVG, which
 * can hold scripts, nor for a remote address, whose server would learn who reads the thread.
 */
export function inertPictureUrl({ base64 }: Attachment): string | undefined {
  const type = base64 === undefined ? undefined : actualType(base64);
  if (base64 === undefined || type === undefined || !INERT_PICTURES.has(type)) return undefined;
  return `data:${type};base64,${base64.replaceAll("-", "+").replaceAll("_", "/")}`;
}

/** The text with a description in place of each data URL and each long run of base64. */
export function withoutBase64(text: string): string {
  const pieces = splitAtBase64(text);
  if (pieces.length === 1 && pieces[0] === text) return text;
  return pieces.map((piece) => (typeof piece === "string" ? piece : describeAttachment(piece))).join("");
}

/** A text as its prose and the files that are encoded in it, in order. */
export function splitAtBase64(text: string): (string | Attachment)[] {
  if (!hasLongRun(text) && !/;base64,/i.test(text)) return [text];
  const pieces: (string | Attachment)[] = [];
  let done = 0;
  ENCODED_START.lastIndex = 0;
  for (let match = ENCODED_START.exec(text); match; match = ENCODED_START.exec(text)) {
    const start = match.index + match[0].length;
    const end = endOfBase64(text, start);
    ENCODED_START.lastIndex = end;
    const [data, isUrl] = [text.slice(start, end), match[0] !== ""];
    if (isUrl ? data === "" : actualType(data) === undefined && !looksRandom(data)) continue;
    if (match.index > done) pieces.push(text.slice(done, match.index));
    pieces.push(stored(data, isUrl ? "file" : "binary data", match[1]));
    done = end;
  }
  return done === 0 ? [text] : done < text.length ? [...pieces, text.slice(done)] : pieces;
}

/** Reads each possible run from its end, and so only a tenth of a prose text. */
function hasLongRun(text: string): boolean {
  for (let start = 0, at = MIN_RUN - 1; at < text.length; at = start + MIN_RUN - 1) {
    while (at >= start && IS_BASE64[text.charCodeAt(at)]) at--;
    if (at < start) return true;
    start = at + 1;
  }
  return false;
}

/** Base64 may be wrapped into lines of one length, as in mail, and those line breaks may be escaped, as in JSON. */
function endOfBase64(text: string, start: number): number {
  const endOfLine = (from: number): number => {
    NOT_BASE64.lastIndex = from;
    return NOT_BASE64.exec(text)?.index ?? text.length;
  };
  let end = endOfLine(start);
  const width = end - start;
  for (let last = width; last === width && width >= MIN_WRAPPED_LINE && width <= 80 && width % 4 === 0; ) {
    const from = end + (/^(?:\r?\n|(?:\\r)?\\n)/.exec(text.slice(end, end + 4))?.[0].length ?? 0);
    const to = endOfLine(from);
    last = to - from;
    // A short last line is told from the first word of a sentence by what follows it.
    if (last === 0 || last > width || (last < width && text[to] !== "=" && (last % 4 !== 0 || text[to] === " "))) break;
    end = to;
  }
  return end + (text.startsWith("==", end) ? 2 : Number(text[end] === "="));
}

/** Tells base64 from other long runs: hexadecimal, paths, slugs, gene sequences, rules of dashes. */
function looksRandom(run: string): boolean {
  if (run.length < MIN_UNMARKED_LENGTH) return false;
  // Sound and bitmaps can begin with a long stretch of one value.
  return [0, Math.floor(run.length / 2)].some((from) => {
    const sample = run.slice(from, from + 4 * MIN_UNMARKED_LENGTH);
    const share = (characters: RegExp): number => 1 - sample.replace(characters, "").length / sample.length;
    return share(/[A-Z]/g) > 0.2 && share(/[a-z]/g) > 0.1 && share(/[/_-]/g) < 0.1 && new Set(sample).size > 24;
  });
}
