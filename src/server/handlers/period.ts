/** A date alone is its midnight in UTC. */
export function periodOf({
  since,
  until,
}: {
  since?: string | undefined;
  until?: string | undefined;
}): Record<"since" | "until", Date | undefined> {
  return { since: since ? new Date(since) : undefined, until: until ? new Date(until) : undefined };
}
