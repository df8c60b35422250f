import { identifier } from "../db/sql.js";

/** Where BullMQ keeps its tables when the queue is in Postgres. It makes them itself, so the role must be able to create in it. */
export const QUEUE_SCHEMA = "coldthread_queue";

/** What an administrator runs so that the role can make BullMQ's tables, and nothing outside their schema. */
export function queueSchemaSql(role: string): string[] {
  return [
    `create schema if not exists ${QUEUE_SCHEMA};`,
    `grant usage, create on schema ${QUEUE_SCHEMA} to ${identifier(role)};`,
  ];
}
