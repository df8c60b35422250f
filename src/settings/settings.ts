export const THREAD_STATES = ["finished", "waiting", "failed", "stopped", "unknown"] as const;
export type ThreadState = (typeof THREAD_STATES)[number];

/** Idle milliseconds before a thread is archived. */
export type Age = number | "never";

/** Overrides for the threads that match every condition given. The first matching rule applies. */
export interface PolicyRule {
  name?: string;
  match: { prefix?: string; schema?: string; metadata?: Record<string, string> };
  ages: Partial<Record<ThreadState, Age>>;
  /** Replaces `retention.keep`. */
  keep?: number;
}

/** The application's own table of threads. */
export interface ApplicationTable extends ThreadTable {
  status?: string;
  updatedAt?: string;
  states: Record<string, ThreadState>;
  /** What becomes of a thread that the table does not list: kept, or judged by its checkpoints alone. */
  unlisted: "keep" | "checkpoints";
}

/** A table of the application that has a column of thread ids. */
export interface ThreadTable {
  /** Defaults to the thread's schema. */
  schema?: string;
  name: string;
  id: string;
}

export const DEFAULT_LABEL_KEY = "user_id";

export interface LabelSources {
  /** `columns` gives each key's column. */
  table?: ThreadTable & { columns: Record<string, string> };
  idPattern?: string;
}

/** What leaves Postgres. `auto`: the whole thread if a wrapper last wrote it, else its history. */
export const REMOVALS = ["auto", "history", "whole"] as const;
export type Remove = (typeof REMOVALS)[number];

export interface Policy extends Record<ThreadState, Age> {
  remove: Remove;
  /** Idle time after which a thread that is not yet due loses its history. */
  trim: Age;
  /** How long sweeps leave a restored or healed thread alone. */
  restAfterRestore: number;
  rules: PolicyRule[];
  table?: ApplicationTable;
}

export interface Retention {
  /** From the thread's last activity. */
  keep: number;
  thenDelete: boolean;
  /** From archiving: a first backlog is often already past its date. */
  grace: number;
  archiveHeld: boolean;
  onForget: "archive" | "erase";
  objectLock: "off" | "governance" | "compliance";
}

export const PACES = ["gentle", "full"] as const;
export type Pace = (typeof PACES)[number];

export interface Limits {
  /** Batches in progress at once. */
  concurrency: number;
  batchThreads: number;
  batchBytes: number;
  /** Of rows read from Postgres. */
  bytesPerSecond?: number;
  lockTimeout: number;
  statementTimeout: number;
  /** A sweep backs off while a replica is further behind than this. */
  maxReplicaLag: number;
  /** A sweep backs off while a timed read of a live thread takes longer than this. */
  maxLiveRead: number;
}

export interface S3Settings {
  /** Defaults to true with a custom endpoint. */
  forcePathStyle?: boolean;
  storageClass?: string;
  serverSideEncryption?: "AES256" | "aws:kms" | "aws:kms:dsse";
  kmsKeyId?: string;
  /** How long a request, or a body, may make no progress. */
  requestTimeout: number;
  attempts: number;
  /** How long a thawed copy stays readable. */
  thawDays: number;
}

export interface OidcSettings {
  issuer: string;
  clientId: string;
  label: string;
  scope: string;
  nameClaim: string;
  rolesClaim: string;
  /** By the values of `rolesClaim`. */
  roles: Record<string, Role>;
}

/** Whom a password is wanted for. */
export interface DatabaseLogin {
  host: string;
  port: number;
  user: string;
  database: string;
}

/** Validated settings with defaults filled in. Durations are milliseconds and sizes are bytes. */
export interface Settings {
  /** Optional here because some commands need neither; whoever connects says what is missing. */
  databaseUrl?: string;
  databasePasswordCommand?: string;
  /** Called for each new connection whose URL has no password. Only code can set it. */
  databasePassword?: (login: DatabaseLogin) => string | Promise<string>;
  store?: string;
  queueUrl?: string;
  /** The schema that commands on single threads act on. */
  schema: string;
  /** Whether `schema` was given, and is no default. */
  schemaIsNamed: boolean;
  /** Whether `limits.concurrency` was given. Its default is for each worker, and a given one for all together. */
  concurrencyIsNamed: boolean;
  /** `[schema]` unless the file lists several and nothing overrides it. An entry may be a pattern: see `schemasOf`. */
  schemas: string[];
  /** New objects are encrypted to each of its keys. */
  ageIdentityFile?: string;
  /** Its keys only open what is there. */
  ageOldIdentityFile?: string;
  /** More public keys to encrypt to. */
  ageRecipients?: string[];
  langgraphAesKey?: string;
  policy: Policy;
  retention: Retention;
  /** With none, workers sweep only when asked. */
  schedule?: { cron: string; timezone: string; stopAfter?: number; pace?: Pace };
  /** The label keys, besides those that rules and `labels` name. */
  index: string[];
  labels: LabelSources;
  /** A segment of a namespace is fixed text or a `{key}`. */
  erasure: { store: string[][]; tables: ThreadTable[] };
  /** Delete triggers on LangGraph's tables that are known to destroy nothing. */
  allowTriggers: string[];
  limits: Limits;
  s3: S3Settings;
  afterSweep: { vacuum: boolean; heartbeatUrl?: string; webhookUrl?: string };
  /** Workers check every archive at least this often. */
  scrub: { every: Age };
  /** Per GB and month. */
  prices: { postgres: number; store: number; currency: string };
  server: { url?: string; sessionLifetime: number; oidc?: OidcSettings };
}

/** Of those who call `serve`. docs/running.md says what each may do. */
export const ROLES = ["viewer", "operator", "compliance", "admin", "restore", "application", "monitor"] as const;
export type Role = (typeof ROLES)[number];
