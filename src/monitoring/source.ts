import { UnavailableError } from "../base/errors.js";

export interface SourceOptions {
  /** Milliseconds that a caller waits. The reading itself goes on, and serves the next caller. */
  patience: number;
  /** Milliseconds for which a reading that took so long is used again. */
  keepFor?: ((took: number) => number) | undefined;
}

/** Something that is read for a scrape. Callers share one reading, so a slow part gets no pile of them. */
export class Source<T> {
  private reading: Promise<T> | undefined;
  private freshUntil = 0;

  constructor(
    readonly name: string,
    private readonly read: () => Promise<T>,
    private readonly options: SourceOptions,
  ) {}

  async get(): Promise<T> {
    const { patience } = this.options;
    if (!this.reading || performance.now() >= this.freshUntil) this.reading = this.refresh();
    let timer: NodeJS.Timeout | undefined;
    const silence = new Promise<never>((_, reject) => {
      timer = setTimeout(() => reject(new UnavailableError(`No answer from ${this.name} in ${patience} ms`)), patience);
    });
    return Promise.race([this.reading, silence]).finally(() => clearTimeout(timer));
  }

  private async refresh(): Promise<T> {
    const started = performance.now();
    let keep = 0;
    this.freshUntil = Infinity;
    try {
      const value = await this.read();
      keep = this.options.keepFor?.(performance.now() - started) ?? 0;
      return value;
    } finally {
      this.freshUntil = performance.now() + keep;
    }
  }
}
