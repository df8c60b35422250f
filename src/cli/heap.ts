import { setFlagsFromString } from "node:v8";

/**
 * Node 24's V8 lets 64 MB of dead buffers gather before it looks at the young ones, and by then it starts a full
 * collection instead: a fifth of the time that a large thread takes. This brings back the threshold of earlier versions.
 * It is for the command's own process, and never for an application's.
 */
export function collectDeadBuffersSooner(): void {
  if (process.versions.v8.startsWith("13.6.")) setFlagsFromString("--scavenger-max-new-space-capacity-mb=8");
}
