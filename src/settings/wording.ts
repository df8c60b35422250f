const MAX_SHOWN = 60;

/** A user's text as part of a one-line message: quoted, short, and with nothing invisible in it. */
export function quote(text: string): string {
  // A URL in the wrong place may hold a password.
  const safe = text.replace(/:\/\/.*/s, "://…");
  const short = safe.length > MAX_SHOWN ? `${safe.slice(0, MAX_SHOWN)}…` : safe;
  return `"${spelledOut(short)}"`;
}

export function spelledOut(text: string): string {
  return text.replace(/(?! )[\p{C}\p{Z}]/gu, (char) => `\\u{${char.codePointAt(0)?.toString(16)}}`);
}

/** The known word that `word` is most likely a misspelling of. */
export function closest(word: string, known: readonly string[], mostEdits = 2): string | undefined {
  const plain = (text: string): string => text.toLowerCase().replace(/[\s_-]/g, "");
  const typed = plain(word.slice(0, MAX_SHOWN));
  const allowed = typed.length > 4 ? mostEdits : 1;
  return known
    .map((candidate) => ({ candidate, edits: editDistance(typed, plain(candidate)) }))
    .filter(({ edits }) => edits <= allowed)
    .sort((a, b) => a.edits - b.edits)[0]?.candidate;
}

/** Insertions, deletions, substitutions and swaps of neighbours. */
function editDistance(a: string, b: string): number {
  const rows: number[][] = [];
  const at = (i: number, j: number): number => (i < 0 || j < 0 ? Math.max(i, j) + 1 : (rows[i]?.[j] ?? 0));
  for (let i = 0; i < a.length; i++) {
    const row: number[] = [];
    rows.push(row);
    for (let j = 0; j < b.length; j++) {
      const edits = [at(i - 1, j) + 1, at(i, j - 1) + 1, at(i - 1, j - 1) + (a[i] === b[j] ? 0 : 1)];
      if (a[i] === b[j - 1] && a[i - 1] === b[j]) edits.push(at(i - 2, j - 2) + 1);
      row.push(Math.min(...edits));
    }
  }
  return at(a.length - 1, b.length - 1);
}

/** The kinds of store, as messages name them. */
export const STORE_FORMS = "s3://bucket/prefix, az://container/prefix or file:///folder";
