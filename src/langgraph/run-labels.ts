/** The three places where an application gives a run its values. */
export interface RunConfig {
  configurable?: unknown;
  metadata?: unknown;
  context?: unknown;
}

/** The run's values for these keys, as text. Nothing else of a run, such as a credential, leaves the process. */
export function labelsOfRun(
  { configurable, metadata, context }: RunConfig,
  keys: Iterable<string>,
): [key: string, value: string][] {
  return [...keys].flatMap((key) => {
    const values = [configurable, metadata, context].map((source) => textOf(Object(source)[key])?.trim());
    return [...new Set(values)].flatMap((value): [string, string][] => (value ? [[key, value]] : []));
  });
}

/** Text as the driver sends it: half a surrogate pair becomes U+FFFD. */
export function asStored(value: unknown): string {
  return Buffer.from(String(value)).toString();
}

/** An object counts if it has a text of its own, as the ids of some libraries do. */
function textOf(value: unknown): string | undefined {
  if (value === null || !["string", "number", "bigint", "boolean", "object"].includes(typeof value)) return undefined;
  const { toString: own } = Object(value);
  if (Array.isArray(value) || typeof own !== "function" || own === Object.prototype.toString) return undefined;
  return asStored(value).replaceAll("\0", "");
}
