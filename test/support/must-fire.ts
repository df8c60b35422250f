import assert from "node:assert";
import { onCleanup } from "./cleanup.js";

/**
 * For a race or fault hook, which calls `fire`. If it has not by the end of the test, the test fails: what it was
 * written to try did not happen. `awaited` says what the hook waits for.
 */
export function mustFire(awaited: string) {
  const hook = {
    fired: false,
    fire() {
      hook.fired = true;
    },
  };
  onCleanup(() => assert(hook.fired, `A hook never fired. It waited for ${awaited}.`));
  return hook;
}
