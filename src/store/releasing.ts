/** A generator that is returned before its first `next` never runs its `finally`. This calls `release` even then. */
export function releasing<T>(generator: AsyncGenerator<T, void>, release: () => unknown): AsyncIterable<T> {
  return {
    [Symbol.asyncIterator]: () => ({
      next: () => generator.next(),
      return: async () => {
        await release();
        return generator.return();
      },
    }),
  };
}
