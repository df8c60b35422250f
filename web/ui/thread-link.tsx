import type { JSX } from "preact";
import type { Thread } from "../../src/server/api/index.js";
import { href } from "../route.js";
import { useSession } from "../session.js";
import { STATUSES } from "../words.js";
import { Badge } from "./parts.js";
import { Name } from "./text.js";

/** `schema` must be given, since another schema may have a thread of the same id. */
export function ThreadLink({ threadId, schema }: { threadId: string; schema: string | null }): JSX.Element {
  const [usual, ...others] = useSession().schemas;
  const elsewhere = schema && schema !== usual ? schema : undefined;
  return (
    <>
      <a
        class="thread-link"
        href={href("replay", { thread: threadId, schema: others.length > 0 ? schema : elsewhere })}
      >
        <Name text={threadId} />
      </a>
      {elsewhere && (
        <span class="muted">
          {" in "}
          <Name text={elsewhere} />
        </span>
      )}
    </>
  );
}

export function ThreadBadges({ thread }: { thread: Thread }): JSX.Element {
  const [name, tone] = STATUSES[thread.status];
  return (
    <>
      <Badge tone={tone}>{name}</Badge>
      {thread.held && (
        <Badge tone="warn" icon="lock">
          On hold
        </Badge>
      )}
      {thread.damaged && (
        <Badge tone="bad" icon="warning">
          Damaged
        </Badge>
      )}
    </>
  );
}
