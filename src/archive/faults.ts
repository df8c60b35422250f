import { ColdthreadError, DamagedError } from "../errors.js";

/** Makes the error for a broken rule. `why` is a clause that quotes nothing from the archive. */
export type Fault = (why: string) => Error;

export function damaged(why: string): DamagedError {
  return new DamagedError(`The archive is damaged: ${why}`, {
    hint: "Put back an intact copy of the object, from an earlier version of it or from a backup of the store.",
  });
}

export function unwritable(why: string): ColdthreadError {
  return new ColdthreadError(`The thread cannot be archived: ${why}`, {
    hint: "Its rows stay in Postgres. Please report this if it happens again.",
  });
}
