/** `1,5`, `1,500` and `1.500` are different numbers in different countries. */
export function hasAmbiguousSeparator(digits: string): boolean {
  return digits.includes(",") || /^[1-9]\d{0,2}\.\d{3}$/.test(digits);
}
