/** Where a bundle goes: a folder, or one download. Files come one at a time, and the checksums last. */
export interface BundleSink {
  /**
   * `name` is a relative path of under 100 ASCII characters, so a plain tar header holds it. `body` has exactly `bytes`
   * bytes, unless it throws.
   */
  add(name: string, bytes: number, body: AsyncIterable<Uint8Array>): Promise<void>;
  finish(): Promise<void>;
  /** What was added is no bundle. Never throws. */
  abort(): Promise<void>;
}
