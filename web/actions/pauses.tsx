import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Pause } from "../../src/server/api/index.js";
import { call } from "../base/client.js";
import { UserText, When } from "../ui/text.js";
import type { Action } from "./dialog.js";

export const PAUSE: Action = {
  label: "Pause deletion",
  icon: "pause",
  needs: "pause",
  title: "Pause all deletion",
  about:
    "Nothing is deleted, erased or expired until an operator lifts this pause, whatever becomes of other pauses. Replay, restore and export keep working.",
  confirm: "Pause",
  async run({ reasonAndCase }) {
    await call("pause", { body: reasonAndCase });
    return { tone: "good", title: "Deletion is paused" };
  },
};

/** `others` is how many more pauses stand. */
export function lift(pause: Pause, others: number): Action {
  return {
    label: "Lift this pause",
    icon: "play",
    needs: "operate",
    title: "Lift this pause",
    about:
      others > 0
        ? `Deletion stays paused, by ${counted(others, "other pause")}.`
        : "Sweeps, erasures and expiry may then delete again. Make sure that its reason has passed.",
    subject: <PauseText pause={pause} />,
    confirm: "Lift",
    async run({ reasonAndCase }) {
      const { pauses } = await call("resume", { body: { ...reasonAndCase, pauseId: pause.id } });
      if (pauses.length === 0) return { tone: "good", title: "Deletion is allowed again" };
      const body = pauses.map((other) => <PauseText key={other.id} pause={other} />);
      return { tone: "warn", title: "That pause is lifted, but deletion is still paused", body };
    },
  };
}

export function PauseText({ pause: { id, by, since, reason } }: { pause: Pause }): JSX.Element {
  return (
    <div>
      <span class="pause-reason">
        <UserText text={reason} />
      </span>
      <span class="muted fine">
        Pause {id}, by <UserText text={by} /> at <When time={since} exact />
      </span>
    </div>
  );
}
