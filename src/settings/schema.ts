import { z } from "zod";
import {
  age,
  count,
  flag,
  metadataValue,
  oneOf,
  parsed,
  period,
  price,
  rate,
  refuse,
  size,
  sqlName,
  text,
  timeout,
  url,
} from "./fields.js";
import { idPatternFault, keyOf } from "./patterns.js";
import { parseCron, parseTimeZone } from "./schedule.js";
import { DEFAULT_LABEL_KEY, PACES, type PolicyRule, REMOVALS, ROLES, THREAD_STATES } from "./settings.js";
import { STORE_FORMS } from "./wording.js";

const because = (error: string, hint: string, ...path: string[]): z.core.$ZodCustomParams => ({
  error,
  path,
  params: { hint },
});
const unique = <Item>(items: Item[]): Item[] => [...new Set(items)];

const match = z
  .strictObject({
    prefix: text.optional().describe("The thread id starts with this."),
    schema: sqlName.optional().describe("The thread is in this schema."),
    metadata: z.record(text, metadataValue).optional().describe("The thread has these labels."),
  })
  .refine(
    ({ prefix, schema, metadata = {} }) =>
      prefix !== undefined || schema !== undefined || Object.keys(metadata).length > 0,
    because("is empty, so it would match every thread", "Give a prefix, schema or metadata."),
  );

const rule = z
  .strictObject({
    name: text.optional().describe("Shown in the reason for each decision."),
    match: match.describe("A thread must meet every condition given."),
    finished: age.optional().describe("Replaces `policy.finished`."),
    waiting: age.optional().describe("Replaces `policy.waiting`."),
    failed: age.optional().describe("Replaces `policy.failed`."),
    stopped: age.optional().describe("Replaces `policy.stopped`."),
    unknown: age.optional().describe("Replaces `policy.unknown`."),
    keep: period.optional().describe("Replaces `retention.keep`."),
  })
  .transform(({ name, match, keep, ...ages }): PolicyRule => ({ name, match, ages, keep }));

const table = z
  .strictObject({
    schema: sqlName.optional().describe("Its schema; by default, the one being swept."),
    name: sqlName.describe("Its name, without schema or SQL quotes."),
    id: sqlName.prefault("thread_id").describe("The column of thread ids."),
    status: sqlName.optional().describe("The column of statuses."),
    updatedAt: sqlName.optional().describe("The column with the time of the last change."),
    states: z.record(z.string(), oneOf(THREAD_STATES)).prefault({}).describe("The state that each status stands for."),
    unlisted: oneOf(["keep", "checkpoints"])
      .prefault("keep")
      .describe("Keep a thread that the table does not list, or judge it by its checkpoints alone."),
  })
  .refine(
    ({ status, states }) => status !== undefined || Object.keys(states).length === 0,
    because("has no effect without a status column", "Set policy.table.status.", "states"),
  );

const policy = z.strictObject({
  finished: age.prefault("14d").describe("Idle time before a finished thread is archived."),
  waiting: age.prefault("never").describe("Idle time before a thread that waits for a person is archived."),
  failed: age.prefault("90d").describe("Idle time before a thread that ended in an error is archived."),
  stopped: age.prefault("90d").describe("Idle time before a thread with work left is archived."),
  unknown: age.prefault("90d").describe("Idle time before a thread of unknown state is archived."),
  remove: oneOf(REMOVALS)
    .prefault("auto")
    .describe(
      "What leaves Postgres: the `whole` thread, its `history`, or with `auto` the whole only if a wrapped saver last wrote it.",
    ),
  trim: age.prefault("never").describe("Idle time after which sweeps also trim a thread that is not yet due."),
  restAfterRestore: period.prefault("7d").describe("How long sweeps leave a restored thread alone."),
  rules: z.array(rule).prefault([]).describe("Other ages and retention for some threads. The first match applies."),
  table: table.optional().describe("The application's own table of threads, which must agree as well."),
});

const tableName = {
  schema: sqlName.optional().describe("Its schema; by default, the thread's."),
  name: sqlName.describe("Its name, without schema or SQL quotes."),
  id: sqlName.prefault("thread_id").describe("The column of thread ids."),
};

const labels = z.strictObject({
  table: z
    .strictObject({
      ...tableName,
      columns: z
        .record(text, sqlName)
        .refine((columns) => Object.keys(columns).length > 0, because("is empty", "Write it as { user_id: customer }."))
        .describe("The column that holds each label key's value."),
    })
    .optional()
    .describe("A table or view of the application that says whose each thread is."),
  idPattern: parsed(text, (pattern) => {
    const fault = idPatternFault(pattern);
    return fault ? refuse(fault, 'Write it as "{user_id}:*", in quotes.') : pattern;
  })
    .optional()
    .describe("Where labels stand in a thread id, such as `{user_id}:*`."),
});

const segment = z.string({ error: 'must be text; put a key in quotes, as "{user_id}"' }).pipe(text);

const namespace = z
  .array(segment)
  .refine(
    (segments) => segments.some((each) => keyOf(each) !== undefined),
    because("names no key, so it would be everyone's", 'Write it as [memories, "{user_id}"].'),
  );

const erasure = z.strictObject({
  store: z
    .array(namespace)
    .prefault([])
    .describe("A person's namespaces in LangGraph's long-term store. All below them goes too."),
  tables: z
    .array(z.strictObject(tableName))
    .prefault([])
    .describe("The application's tables whose rows go with an erased thread."),
});

const retention = z.strictObject({
  keep: period.prefault("365d").describe("How long an archive must be kept, from the thread's last activity."),
  thenDelete: flag.prefault(false).describe("Let `expire` destroy archives that are past their date."),
  grace: period.prefault("30d").describe("`expire` spares an archive for this long after it was made."),
  archiveHeld: flag.prefault(false).describe("Let sweeps move a thread under a legal hold out of Postgres."),
  onForget: oneOf(["archive", "erase"])
    .prefault("archive")
    .describe("What `forget` does. With `erase`, a user's deletion overrides retention."),
  objectLock: oneOf(["off", "governance", "compliance"])
    .prefault("off")
    .describe("Has the bucket lock each new archive until its retention ends."),
});

const schedule = z.strictObject({
  cron: parsed(z.string(), parseCron).prefault("30 2 * * *").describe("Minute, hour, day, month and weekday."),
  timezone: parsed(z.string(), parseTimeZone).prefault("UTC").describe("A name such as `Asia/Kolkata`."),
  stopAfter: timeout.optional().describe("A scheduled sweep stops after this long; the next carries on."),
  pace: oneOf(PACES)
    .prefault("gentle")
    .describe("`gentle` goes as fast as live reads stay fast; `full` uses all of `limits`."),
});

const limits = z.strictObject({
  concurrency: count(64)
    .prefault(4)
    .describe(
      "Batches in progress at once, in all workers together; at most 64. If not set, each worker adds 4, up to 16.",
    ),
  batchThreads: count(1000).prefault(200).describe("Threads in a batch; at most 1000."),
  batchBytes: size.prefault("32MB").describe("Bytes of rows in a batch."),
  bytesPerSecond: rate.optional().describe("Bytes of rows archived each second by all processes, such as `20MB`."),
  lockTimeout: timeout.prefault("2s").describe("The longest wait for a Postgres lock."),
  statementTimeout: timeout.prefault("5min").describe("The longest that one statement may run."),
  maxReplicaLag: timeout.prefault("30s").describe("A sweep backs off while a replica is further behind."),
  maxLiveRead: timeout
    .prefault("250ms")
    .describe("A sweep waits while a live read takes longer. A gentle one slows down at a 25th of it."),
});

const storageClass = parsed(text, (name) =>
  /^(GLACIER|DEEP_ARCHIVE)$/i.test(name)
    ? refuse("is a class that cannot be read back after the upload", "Move archives there with a lifecycle rule.")
    : name,
);

const s3 = z
  .strictObject({
    forcePathStyle: flag.optional().describe("Put the bucket in the path; by default, true with a custom endpoint."),
    storageClass: storageClass
      .optional()
      .describe("Of new archives. Not `GLACIER` or `DEEP_ARCHIVE`, which cannot be read back."),
    serverSideEncryption: oneOf(["AES256", "aws:kms", "aws:kms:dsse"])
      .optional()
      .describe("Encryption by the provider."),
    kmsKeyId: text.optional().describe("The key for `aws:kms` and `aws:kms:dsse`."),
    requestTimeout: timeout.prefault("30s").describe("How long a request may make no progress."),
    attempts: count(100).prefault(6).describe("Tries for each request; at most 100."),
    thawDays: count(365).prefault(7).describe("Days that a thawed copy stays readable; at most 365."),
  })
  .refine(
    ({ kmsKeyId, serverSideEncryption }) => kmsKeyId === undefined || serverSideEncryption?.startsWith("aws:kms"),
    because("has no effect without KMS encryption", "Set s3.serverSideEncryption to aws:kms.", "kmsKeyId"),
  );

const webUrl = url(/^https?:\/\/[^/]/i, "https://host/path");

const afterSweep = z.strictObject({
  vacuum: flag.prefault(false).describe("Run a plain `VACUUM (ANALYZE)` on the checkpoint tables."),
  heartbeatUrl: webUrl.optional().describe("A monitor to ping after a sweep."),
  webhookUrl: webUrl.optional().describe("Receives the outcome of a sweep."),
});

const scrub = z.strictObject({
  every: age.prefault("30d").describe("Workers check every archive at least this often, or `never`."),
});

const prices = z.strictObject({
  postgres: price.prefault(0.115).describe("Of a GB in Postgres for a month."),
  store: price.prefault(0.023).describe("Of a GB in the store for a month."),
  currency: text.prefault("USD").describe("Shown beside costs."),
});

const issuerUrl = url(/^(https:\/\/[^/]|http:\/\/(127\.0\.0\.1|localhost|\[::1\])(:\d+)?(\/|$))/i, "https://host/path");

const oidc = z.strictObject({
  issuer: issuerUrl.describe("The provider's issuer URL."),
  clientId: text.describe("As registered there. Its secret, if any, goes in `COLDTHREAD_OIDC_CLIENT_SECRET`."),
  label: text.prefault("single sign-on").describe("The provider's name on the sign-in page."),
  scope: text.prefault("openid email profile").describe("The scopes to ask for."),
  nameClaim: text.prefault("email").describe("The claim that names the person in the journal."),
  rolesClaim: text.prefault("groups").describe("The claim with the person's groups. Dots lead into an object."),
  roles: z.record(z.string(), oneOf(ROLES)).describe("The role that each value of that claim gives."),
});

const server = z.strictObject({
  url: url(/^https?:\/\/([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?\/?$/i, "https://host, with no path")
    .optional()
    .describe("Where browsers reach `serve`, if that is through a proxy."),
  sessionLifetime: timeout.prefault("12h").describe("How long a sign-in lasts."),
  oidc: oidc.optional().describe("Sign-in through an OpenID Connect provider."),
});

/** The settings file. The JSON Schema and the reference in docs/settings.md are generated from this. */
export const settingsSchema = z.strictObject({
  databaseUrl: url(/^postgres(ql)?:\/\//i, "postgres://user:password@host:5432/database")
    .optional()
    .describe("The Postgres that holds the checkpoints."),
  databasePasswordCommand: text
    .optional()
    .describe("A shell command that prints the current password, for a Postgres URL that has none."),
  store: url(/^((s3|az):\/\/[^/@:\s]+(\/|$)|file:\/\/\/)/i, STORE_FORMS)
    .optional()
    .describe("Where archives go: `s3://bucket/prefix`, `az://container/prefix` or `file:///folder`."),
  queueUrl: url(/^(rediss?|postgres(ql)?):\/\//i, "redis://host:6379 or postgres://host/database")
    .optional()
    .describe("Redis, or a direct Postgres connection, for the queue; by default, `databaseUrl`."),
  schema: sqlName
    .optional()
    .describe(
      "The schema that a thread id means if several have it; by default `public`, or the only one in `schemas`.",
    ),
  schemas: z
    .array(sqlName)
    .min(1, "is empty")
    .transform(unique)
    .optional()
    .describe("The schemas that commands cover, where `*` matches any text; by default, `schema` alone."),
  ageIdentityFile: text.optional().describe("An `age` identity file. New archives are encrypted to each key in it."),
  ageOldIdentityFile: text.optional().describe("An identity file of retired keys, which only open what is there."),
  ageRecipients: z
    .array(text)
    .transform(unique)
    .optional()
    .describe("More `age` public keys that new archives are encrypted to, such as one for escrow."),
  policy: policy.prefault({}).describe("Which threads are archived, and when."),
  retention: retention.prefault({}).describe("How long archives are kept."),
  schedule: schedule.optional().describe("When workers sweep. With none, they sweep only when asked."),
  index: z
    .array(text)
    .transform(unique)
    .prefault([DEFAULT_LABEL_KEY])
    .describe("The label keys, which `--where` can use on live and archived threads."),
  labels: labels.prefault({}).describe("Further sources of labels, for threads that do not carry theirs."),
  erasure: erasure.prefault({}).describe("What else holds a person's data."),
  allowTriggers: z
    .array(sqlName)
    .prefault([])
    .describe("Delete triggers on the checkpoint tables that destroy nothing. Any other stops a sweep."),
  limits: limits.prefault({}).describe("How hard a sweep may work the database."),
  s3: s3.prefault({}).describe("Options of an S3 store. `requestTimeout` and `attempts` hold for Azure too."),
  afterSweep: afterSweep.prefault({}).describe("What follows a sweep."),
  scrub: scrub.prefault({}).describe("Regular checks of stored archives."),
  prices: prices.prefault({}).describe("For estimates of cost."),
  server: server.prefault({}).describe("Options of `serve`."),
});

/** Settings in the file's own shape: durations and sizes are text with a unit. */
export type SettingsInput = z.input<typeof settingsSchema>;

type JsonSchema = z.core.JSONSchema.JSONSchema;

export interface SettingsKey {
  /** The enclosing keys, with `[]` after a list: `policy.rules[].match`. Empty at the top. */
  section: string;
  name: string;
  required: boolean;
  schema: JsonSchema;
}

export function jsonSchema(): JsonSchema {
  return z.toJSONSchema(settingsSchema, { io: "input", target: "draft-7" });
}

/** Every key that the file may have, in the schema's order. */
export function listKeys(parent: JsonSchema = jsonSchema(), section = ""): SettingsKey[] {
  return Object.entries((parent.properties ?? {}) as Record<string, JsonSchema>).flatMap(([name, schema]) => {
    const path = section ? `${section}.${name}` : name;
    const inner = schema.items ? listKeys(schema.items as JsonSchema, `${path}[]`) : listKeys(schema, path);
    return [{ section, name, required: parent.required?.includes(name) ?? false, schema }, ...inner];
  });
}
