import type { Labels } from "../../checkpoints/labels.js";
import type { Where } from "../../settings/where.js";
import { describeWhere } from "../../settings/where.js";
import { counted, printable, quoted } from "../../text.js";
import type { Selection } from "./select.js";

export function describeUnlabelled(count: number, where: Where): string {
  const keys = Object.keys(where).map(printable).join(" or ");
  return `${counted(count, "thread")} ${count === 1 ? "has" : "have"} no value for ${keys}, and could not be judged.`;
}

export function describeSelection({
  threadIds,
  where,
  since,
  until,
  prefix,
  states,
  schema,
  schemas,
}: Selection): string {
  return [
    threadIds ? `${counted(threadIds.length, "thread")} by id` : "every thread",
    where && `with ${describeWhere(where)}`,
    prefix && `whose id starts with ${quoted(prefix)}`,
    states && `in the state ${states.join(" or ")}`,
    since && `active from ${since.toISOString()} on`,
    until && `active before ${until.toISOString()}`,
    (schema ?? schemas) && `in ${[schema ?? schemas ?? []].flat().map(quoted).join(", ")}`,
  ]
    .filter(Boolean)
    .join(", ");
}

export function describeLabels(labels: Labels): string {
  return Object.entries(labels)
    .flatMap(([key, values]) => (values.length > 0 ? `${key}=${values.join(", ")}` : []))
    .join("; ");
}
