# yaml-language-server: $schema=coldthread.schema.json
#
# Many tenants in several schemas, some on terms of their own. The first rule that matches a thread applies.

store: s3://example-archive/tenants

schemas: [public, "tenants_*"]

policy:
  finished: 14d
  rules:
    - name: load tests
      match: { prefix: "loadtest-" }
      finished: 1d
      failed: 1d
      stopped: 1d
      keep: 30d
    - name: acme
      match: { metadata: { tenant: acme } }
      finished: 60d
      keep: 7y
    - name: free plan in the EU
      match: { schema: tenants_eu, metadata: { plan: free } }
      finished: 7d
      waiting: 30d
      keep: 90d

schedule:
  cron: "0 1 * * *"
  timezone: UTC
  stopAfter: 4h
  # The database has cores to spare, so the limits below set the speed.
  pace: full

index: [tenant, user_id]

limits:
  concurrency: 8
  bytesPerSecond: 40MB
  maxReplicaLag: 10s
