# yaml-language-server: $schema=coldthread.schema.json
#
# An Aegra server. Give its database in COLDTHREAD_DATABASE_URL. docs/returning-users.md says how to wrap its saver.

store: s3://example-archive/aegra

policy:
  table:
    name: thread
    status: status
    updatedAt: updated_at
    states: { idle: finished, interrupted: waiting, error: failed } # a busy thread stays
    unlisted: checkpoints

# Whose a thread is, as Aegra's authentication says. A client can put any user_id in a run's config.
labels:
  table: { name: thread, columns: { user_id: user_id } }

erasure:
  # A run's row has its input and the whole conversation so far, and a thread's has its first message.
  tables: [{ name: runs }, { name: crons }, { name: thread_ttl }, { name: thread }]
  # Where Aegra's store API keeps a user's items. Add the namespaces that your graphs write to.
  store: [[users, "{user_id}"]]
