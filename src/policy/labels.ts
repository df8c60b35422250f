// Who owns a thread, given the labels that were found on it, and whether it matches a `--where` filter.

import {
  externalLabelKeys,
  type FoundLabel,
  type LabelOrigin,
  type Labels,
  type LabelsAndOwners,
  valuesOf,
} from "../checkpoints/labels.js";
import type { LabelSources, Policy, Settings } from "../settings/settings.js";
import type { Where } from "../settings/where.js";

/** Whose a thread is, over all of its generations and live rows. */
export interface ThreadLabels {
  labels: Labels;
  /**
   * Several for one key where different people have had conversations under the same id, or the table lists several.
   * None if any of those conversations has no known owner.
   */
  owners: Labels;
  /** Keys for which one of its archives has not been read, so that it may have more values. */
  unread: string[];
}

export const NO_LABELS: ThreadLabels = { labels: {}, owners: {}, unread: [] };

const NO_LABELS_OR_OWNERS: LabelsAndOwners = { labels: {}, owners: {} };

/** A conversation's labels: those that it had before, and those found since. Nothing is ever lost, nor its owner changed. */
export function addLabels(before: LabelsAndOwners | undefined, found: FoundLabel[], keys: string[]): LabelsAndOwners {
  const earlier = before ?? NO_LABELS_OR_OWNERS;
  const inOrder = found
    .map((label) => ({ ...label, value: label.value.trim() }))
    .filter(({ value }) => value !== "")
    .sort((a, b) => Number(sortKeyOf(a) > sortKeyOf(b)) - Number(sortKeyOf(a) < sortKeyOf(b)));
  const entries = keys.map((key) => {
    const ofKey = inOrder.filter((label) => label.key === key);
    const wasReadBefore = Object.hasOwn(earlier.owners, key);
    const known = valuesOf(earlier.labels, key);
    const valuesFrom = (...origins: LabelOrigin[]): string[] =>
      ofKey.filter(({ origin }) => origins.includes(origin)).map(({ value }) => value);
    const ownerValues = new Set(valuesFrom("listed", "input"));
    const participantValues = new Set([...valuesFrom("answer"), ...(wasReadBefore ? known : [])]);
    const owner =
      (wasReadBefore ? earlier.owners[key] : null) ??
      ofKey.find(({ value }) => ownerValues.has(value) || !participantValues.has(value))?.value ??
      null;
    const seen = ofKey.map(({ value }) => value);
    const values = [...(owner === null ? [] : [owner]), ...(wasReadBefore ? [...known, ...seen] : [...seen, ...known])];
    return { key, owner, values: [...new Set(values)] };
  });
  return {
    labels: { ...earlier.labels, ...Object.fromEntries(entries.map(({ key, values }) => [key, values])) },
    owners: { ...earlier.owners, ...Object.fromEntries(entries.map(({ key, owner }) => [key, owner])) },
  };
}

export function hasLabels(labels: Labels, where: Where = {}): boolean {
  return Object.entries(where).every(([key, value]) => valuesOf(labels, key).includes(value));
}

/**
 * `unlabelled`: nothing speaks against a match, but the thread has no owner for one of the keys. `unread`: likewise,
 * but an archive that could not be read may have the value.
 */
export type LabelMatch = "yes" | "no" | "unlabelled" | "unread";

export function matchLabels({ labels, owners, unread }: ThreadLabels, where: Where = {}): LabelMatch {
  const unmatchedKeys = Object.entries(where)
    .filter(([key, value]) => !valuesOf(labels, key).includes(value))
    .map(([key]) => key);
  if (unmatchedKeys.length === 0) return "yes";
  if (unmatchedKeys.some((key) => valuesOf(owners, key).length > 0 && !unread.includes(key))) return "no";
  return unmatchedKeys.some((key) => unread.includes(key)) ? "unread" : "unlabelled";
}

/** Whether every conversation under the id is this person's. */
export function isOwnedBy({ owners, unread }: ThreadLabels, where: Where): boolean {
  return Object.entries(where).every(([key, value]) => {
    const [owner, ...others] = valuesOf(owners, key);
    return owner === value && others.length === 0 && !unread.includes(key);
  });
}

/** The keys that sweeps and wrappers record. */
export function labelKeys({
  policy,
  index,
  labels = {},
}: Pick<Settings, "policy" | "index"> & { labels?: LabelSources | undefined }): string[] {
  return [...new Set([...index, ...ruleKeys(policy), ...externalLabelKeys(labels)])];
}

export function ruleKeys({ rules }: Policy): string[] {
  return [...new Set(rules.flatMap(({ match }) => Object.keys(match.metadata ?? {})))];
}

/** A label from the application's table or the thread's id sorts before any checkpoint's. */
function sortKeyOf({ origin, first }: FoundLabel): string {
  return origin === "listed" ? "" : `at ${first}`;
}
