import { type Conversation, depthOf, type Link } from "./history.js";
import type { Step } from "./model.js";

export type Place = Pick<Step, "depth" | "branch" | "forkedFrom" | "superseded">;

/** A checkpoint's first child continues its branch, and every other child begins a new one. */
export function placesIn(conversation: Conversation): Map<Link, Place> {
  const links = [...conversation.links.values()];
  const current = new Set<Link>();
  const newest = new Map(links.map((link) => [link.namespace, link]));
  for (const tip of newest.values()) {
    for (let link: Link | undefined = tip; link; link = link.parent) current.add(link);
  }
  const forked = links.some((link) => link.children.length > 1);

  // A caller's namespace is shorter, so it has its place before its subgraph needs it.
  const starts = links.filter((link) => link.parent?.children[0] !== link);
  starts.sort((a, b) => a.namespace.length - b.namespace.length || a.number - b.number);
  const places = new Map<Link, Place>();
  let branches = 1;
  for (const start of starts) {
    const ownBranch = start.parent ? ++branches : undefined;
    for (let link: Link | undefined = start; link; link = link.children[0]) {
      // A subgraph belongs with the step into which its result went.
      const outcome = link.caller && (link.caller.children[0] ?? link.caller);
      const outer = outcome && places.get(outcome);
      places.set(link, {
        depth: depthOf(start),
        branch: ownBranch ?? outer?.branch ?? 1,
        forkedFrom: link === start ? (link.parent?.number ?? null) : null,
        superseded: (forked && !current.has(link)) || (outer?.superseded ?? false),
      });
    }
  }
  return places;
}
