import fc from "fast-check";
import { expect, it } from "vitest";
import { decide } from "../../src/policy/decide.js";
import { THREAD_STATES } from "../../src/settings/settings.js";
import { DAY } from "../../src/settings/units.js";

const maybe = <T>(value: fc.Arbitrary<T>) => fc.option(value, { nil: undefined, freq: 2 });
const span = fc.constantFrom(0, 1, 14, 90).map((days) => days * DAY);
const age = fc.oneof(span, span, fc.constant("never" as const));
const ages = { finished: age, waiting: age, failed: age, stopped: age, unknown: age };
const time = fc.option(fc.integer({ min: -200, max: 20 }).map((days) => new Date(days * DAY)));
const state = fc.constantFrom(...THREAD_STATES);

const cases = fc.record({
  schema: fc.constant("public"),
  labels: fc.constant({}),
  facts: fc.record({
    threadId: fc.constantFrom("a1", "b1"),
    state,
    firstActivity: fc.constant(null),
    lastActivity: time,
    headCheckpointId: fc.constant(null),

    listed: fc.option(
      fc.record({ status: fc.option(fc.constantFrom("closed", "open", ...THREAD_STATES)), updatedAt: time }),
    ),
  }),
  catalog: fc.record({ held: fc.constant(false as boolean), restoredAt: time, firstSeenAt: time }),
  choice: fc.record({
    olderThan: maybe(span),
    include: maybe(fc.oneof(fc.constant("all" as const), fc.array(state))),
  }),
  policy: fc.record({
    ...ages,
    restAfterRestore: span,
    rules: fc.array(fc.record({ match: fc.constant({ prefix: "a" }), ages: fc.record(ages, { requiredKeys: [] }) }), {
      maxLength: 2,
    }),
    table: maybe(
      fc.record({
        name: fc.constant("meta"),
        id: fc.constant("id"),
        status: maybe(fc.constant("status")),
        states: fc.record({ closed: state }),
        unlisted: fc.constantFrom("keep" as const, "checkpoints" as const),
      }),
    ),
  }),
});
type Case = typeof cases extends fc.Arbitrary<infer T> ? T : never;

const goes = (one: Case, days = 0) => decide(one, one.choice, one.policy, new Date(days * DAY)).action === "archive";
const always = (holds: (one: Case) => boolean) => fc.assert(fc.property(cases, holds), { seed: 3, numRuns: 2000 });

it("draws cases of both kinds", () => {
  const going = fc.sample(cases, { seed: 3, numRuns: 1000 }).filter((one) => goes(one)).length;
  expect(going).toBeGreaterThan(200);
  expect(going).toBeLessThan(800);
});

it("never takes a held thread", () => {
  always((one) => !goes({ ...one, catalog: { ...one.catalog, held: true } }, 9999));
});

it("never takes a state set to never without --include", () => {
  always(({ facts, choice, policy, ...rest }) => {
    const rules = policy.rules.map((rule) => ({ ...rule, ages: { ...rule.ages, waiting: undefined } }));
    const include = choice.include === "all" ? [] : choice.include?.filter((name) => name !== "waiting");
    const waiting: Case = {
      ...rest,
      facts: { ...facts, state: "waiting" },
      choice: { ...choice, include },
      policy: { ...policy, rules, waiting: "never" },
    };
    return !goes(waiting, 9999);
  });
});

it("takes later what it takes now", () => {
  always((one) => !goes(one) || [1, 30, 9999].every((days) => goes(one, days)));
});

it("never takes a thread sooner because of the table", () => {
  always((one) => !goes(one) || goes({ ...one, policy: { ...one.policy, table: undefined } }));
});

it("only adds threads with --include", () => {
  always((one) => goes(one) || !goes({ ...one, choice: { ...one.choice, include: undefined } }));
});

it("takes every thread with --older-than 0s --include all", () => {
  always((one) => goes({ ...one, choice: { olderThan: 0, include: "all" } }));
});
