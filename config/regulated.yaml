# yaml-language-server: $schema=coldthread.schema.json
#
# A regulated team: long retention, and a thread goes only when the application's own table agrees.

store: s3://example-records/agent-threads

policy:
  finished: 30d
  failed: 180d
  stopped: 180d
  unknown: never
  waiting: never
  restAfterRestore: 30d
  table:
    name: thread_meta
    id: thread_id
    status: status
    updatedAt: updated_at
    states: { closed: finished, awaiting_human: waiting }
    unlisted: keep

retention:
  keep: 2557d # seven calendar years; 7y would be 2555 days
  thenDelete: false
  objectLock: off

schedule:
  cron: "0 3 * * *"
  timezone: Europe/London
  stopAfter: 2h

index: [user_id, case_id]
labels:
  table: { name: thread_meta, columns: { user_id: customer_id, case_id: case_id } }
erasure:
  tables: [{ name: thread_meta }]

s3:
  serverSideEncryption: aws:kms
  kmsKeyId: alias/agent-threads

scrub:
  every: 14d
