# yaml-language-server: $schema=coldthread.schema.json
#
# A support bot: finished chats leave Postgres after two weeks, unanswered approvals after 90 days.
# Give the database in COLDTHREAD_DATABASE_URL, so that its password stays out of this file.

store: s3://example-archive/support-bot

policy:
  finished: 14d
  waiting: 90d # the default is never; an archived approval must be restored before it can be answered

schedule:
  cron: "30 2 * * *"
  timezone: Asia/Kolkata
  stopAfter: 3h

labels:
  idPattern: "{user_id}:*" # thread ids such as u42:1f0c2a
erasure:
  store: [[memories, "{user_id}"]]

afterSweep:
  vacuum: true
