import type { z } from "zod";
import { DamagedError } from "../../errors.js";
import type { Context } from "../context.js";
import { getSealed, putSealedOnce } from "./sealed-objects.js";

/** The receipt for a whole tenant names every thread. */
const MAX_BYTES = 64 << 20;

/** A small JSON object of the store, such as a hold or a tombstone. Null if it is gone. */
export async function readRecord<T>(context: Context, key: string, shape: z.ZodType<T>): Promise<T | null> {
  const bytes = await getSealed(context, key, MAX_BYTES);
  try {
    return bytes && shape.parse(JSON.parse(bytes.toString()));
  } catch {
    throw new DamagedError(`${key} in the store cannot be read`, {
      hint: "Put back an intact copy, from an earlier version of the object or from a backup of the store.",
    });
  }
}

/** Keeps only the fields of `shape`. A key always has the same record, so one that is there already is left alone. */
export function writeRecord(context: Context, key: string, shape: z.ZodType, record: unknown): Promise<void> {
  return putSealedOnce(context, key, Buffer.from(JSON.stringify(shape.parse(record))));
}
