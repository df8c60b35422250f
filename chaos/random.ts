import { createHash } from "node:crypto";

/** A repeatable stream of choices. Each user takes its own, so that timing cannot shuffle one's draws into another's. */
export class Random {
  private draws = 0;

  constructor(private readonly name: string) {}

  fork(name: string): Random {
    return new Random(`${this.name}/${name}`);
  }

  below(limit: number): number {
    return (
      createHash("sha256")
        .update(`${this.name}#${this.draws++}`)
        .digest()
        .readUInt32BE() % limit
    );
  }

  oneIn(times: number): boolean {
    return this.below(times) === 0;
  }

  pick<T>(items: readonly T[]): T {
    const item = items[this.below(items.length)];
    if (item === undefined) throw new Error("There is nothing to pick from");
    return item;
  }

  shuffled<T>(items: readonly T[]): T[] {
    const ranked = items.map((item) => ({ item, rank: this.below(2 ** 32) }));
    return ranked.sort((a, b) => a.rank - b.rank).map(({ item }) => item);
  }

  /** Base64 that no compressor can shrink below `bytes`. */
  noise(bytes: number): string {
    return createHash("shake128", { outputLength: bytes })
      .update(`${this.name}#${this.draws++}`)
      .digest("base64");
  }
}
