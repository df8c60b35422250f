import type { Job } from "bullmq";
import type { Problem } from "../errors.js";

/** What one kind of job is given, keeps between attempts, and ends with. All plain JSON. */
export interface JobType {
  order: unknown;
  state: unknown;
  result: unknown;
}

/** The result is kept here and not returned, since BullMQ copies return values into events that outlive the job. */
export interface Envelope<T extends JobType> {
  order: T["order"];
  state?: T["state"];
  answer?: { result: T["result"] } | { problem: Problem };
  /** The job carries on after this answer. */
  early?: boolean;
}

/** JSON inside a string, since Postgres's jsonb refuses NUL and lone surrogates. */
export interface Sealed {
  json: string;
}

export type SealedJob = Job<Sealed>;

/** Set by whoever waits for a job, in a field that its worker never writes. */
export const STOP = "stop";

export function seal<T extends JobType>(envelope: Envelope<T>): Sealed {
  return { json: JSON.stringify(envelope) };
}

export function unseal<T extends JobType>({ data }: SealedJob): Envelope<T> {
  return JSON.parse(data.json);
}
