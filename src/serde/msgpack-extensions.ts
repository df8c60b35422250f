import { fromArguments, fromKeywords } from "./instances.js";
import { sha256, tagged, type Value } from "./value.js";

const [ONE_ARGUMENT, ARGUMENTS, KEYWORDS, METHOD, PYDANTIC_1, PYDANTIC_2, NUMPY, DELTA_SNAPSHOT] = [
  0, 1, 2, 3, 4, 5, 6, 7,
];
export const LAST_EXTENSION = DELTA_SNAPSHOT;

/** The value of one of Python LangGraph's extension types; undefined if the payload is not of its form. */
export function reviveExtension(type: number, payload: Value): Value | undefined {
  if (type === DELTA_SNAPSHOT) return payload;
  if (!Array.isArray(payload)) return undefined;
  if (type === NUMPY) return numpyArray(payload);

  const [module, name, given] = payload;
  if (typeof module !== "string" || typeof name !== "string" || given === undefined) return undefined;
  if (type === ONE_ARGUMENT || type === METHOD) return fromArguments(module, name, [given]);
  if (type === KEYWORDS || type === PYDANTIC_1 || type === PYDANTIC_2) return fromKeywords(module, name, given);
  return type === ARGUMENTS && Array.isArray(given) ? fromArguments(module, name, given) : undefined;
}

function numpyArray([dtype, shape, _order, data]: Value[]): Value | undefined {
  const bytes = tagged(data, "bytes");
  if (typeof dtype !== "string" || !Array.isArray(shape) || !bytes) return undefined;
  return { $type: "ndarray", dtype, shape, sha256: sha256(Buffer.from(bytes.base64, "base64")) };
}
