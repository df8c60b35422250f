/** A message's text starts with this, so that it can be found in any row or archive. */
export function tagOf(number: number): string {
  return `<said ${number}>`;
}

export function numbersIn(text: string): number[] {
  return [...new Set([...text.matchAll(/<said (\d+)>/g)].map(([, number]) => Number(number)))];
}
