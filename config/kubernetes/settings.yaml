# yaml-language-server: $schema=../coldthread.schema.json
#
# The database, the store and every key come from the Secret.

policy:
  finished: 14d

# Without a schedule, a sweep runs only when someone asks. Read `coldthread plan`, then take the # away.
# schedule: { cron: "30 2 * * *", timezone: UTC, stopAfter: 3h }
