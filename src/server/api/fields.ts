// The fields that several routes share.
import { z } from "zod";

/** ISO 8601, in UTC. */
export const time = z.string().meta({ format: "date-time" });
export const count = z.number();
export const threadState = z.enum(["finished", "waiting", "failed", "stopped", "unknown"]);
export const threadStatus = z.enum(["live", "archived", "trimmed", "forgotten"]);

/** Text that Postgres can hold. */
export const text = z.string().refine((value) => !/[\0\p{Cs}]/u.test(value), "holds a NUL or half a surrogate pair");
/** A reason, or the name of a case. */
export const shortText = text.max(2000).refine((value) => value.trim() !== "", "is empty");
export const metadata = z.record(text, text);

export const labels = z.record(z.string(), z.array(z.string()));
export const unlabelled = count.describe(
  "Threads that have no value for a key of `where`, and so could not be judged.",
);
export const flag = z.stringbool();
export const dateOrder = z.enum(["newest", "oldest"]).optional();
export const dateOrTime = z.union([z.iso.datetime({ offset: true }), z.iso.date()], "is not an ISO 8601 date or time");

/** A query parameter that may be given more than once. Hono makes an array only of one that is. */
export function repeatable<T extends z.ZodType>(
  item: T,
): z.ZodOptional<z.ZodType<z.output<T>[], z.input<T> | z.input<T>[]>> {
  return z.preprocess((given: z.input<T> | z.input<T>[]) => [given].flat(), z.array(item)).optional();
}

export const schemaChoice = {
  schema: text.optional().describe("One of the server's schemas. By default, all of them."),
};

/** On every route under `/threads/{id}`: in the query, or in the body of a POST. */
export const threadAddress = {
  ...schemaChoice,
  threadId: text.optional().describe("Any thread id, with `-` in its place in the path."),
};

/** The reason and the case go into the journal. */
export const reasonAndCase = { reason: shortText.optional(), case: shortText.optional() };

export const paging = {
  cursor: z.string().optional().describe("The `nextCursor` of the page before, with the same filters."),
  limit: z.coerce.number<number>().int().min(1).max(500).default(50),
};

/** A page may be short, even empty, and not be the last: go by `nextCursor`. */
export function page<T extends z.ZodType>(
  item: T,
): z.ZodObject<{ items: z.ZodArray<T>; nextCursor: z.ZodNullable<z.ZodString> }> {
  return z.object({ items: z.array(item), nextCursor: z.string().nullable() });
}

/** Every error, as `application/problem+json`. */
export const problem = z
  .object({
    type: z.string(),
    title: z.string(),
    status: z.number(),
    detail: z.string().describe("The cause, then the next step."),
    code: z
      .string()
      .describe(
        "usage, unauthenticated, forbidden, csrf, wrong-host, not-found, no-route, refused, too-large, too-many, damaged, key, not-ready, unavailable, failed or unexpected",
      ),
    retryable: z.boolean(),
  })
  .meta({ id: "Problem" });
export type ApiProblem = z.infer<typeof problem>;

/** A failure inside an answer that is otherwise good. */
export const failure = z.object({ code: z.string(), message: z.string(), retryable: z.boolean() });
export const failures = z.array(failure.extend({ schema: z.string(), threadId: z.string() }));

/** For large models that have a type and a manual of their own: the schema documents only their outline. */
export function withOutline<T>(outline: z.ZodType): z.ZodType<T> {
  return outline as z.ZodType<T>;
}
