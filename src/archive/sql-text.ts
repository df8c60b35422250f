const NAME = /(?:[a-z_][a-z0-9_]*|"(?:[^"\0]|"")+")/.source;
const MODIFIER = /(?:-?[\w.]+|'[\w. ]*')/.source;
const MODIFIERS = `(?:\\(${MODIFIER}(?:, ?${MODIFIER})*\\))?`;
const UNIT = "(?:year|month|day|hour|minute|second)";
const TYPES = [
  `(?:${NAME}\\.)?${NAME}${MODIFIERS}`,
  "double precision",
  `(?:character|bit) varying${MODIFIERS}`,
  `time(?:stamp)?${MODIFIERS} with(?:out)? time zone`,
  `interval ${UNIT}(?: to ${UNIT})?${MODIFIERS}`,
];
const TYPE = new RegExp(`^(?:${TYPES.join("|")})(?:\\[\\])?$`);
const MAX_TYPE_LENGTH = 1024;

/** Whether `format_type` could have printed this, so that it is a type and nothing more in a statement. */
export function isTypeName(text: string): boolean {
  return text.length <= MAX_TYPE_LENGTH && TYPE.test(text);
}

/**
 * Whether this stays inside parentheses put around it, as all that `pg_get_expr` prints does.
 * It may still call any function.
 */
export function isOneExpression(text: string): boolean {
  if (text.includes("\0")) return false;
  const bare = text.replace(/'[^']*'|"[^"]*"/g, (quoted) => (quoted.startsWith("'") ? "\0" : "_"));
  // An open quote, a second statement, a comment, or a kind of quoting that would end elsewhere.
  if (/['";$\\]|--|\/\*|e\0/i.test(bare) || bare.trim() === "") return false;
  let depth = 0;
  for (const character of bare) {
    if (character === "(" || character === "[") depth++;
    if (character === ")" || character === "]") depth--;
    if (depth < 0 || (depth === 0 && character === ",")) return false;
  }
  return depth === 0;
}
