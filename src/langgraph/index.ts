export { ColdthreadError, DamagedError, NotReadyError, RefusedError, UnavailableError, UsageError } from "../errors.js";
export type { RehydratingOptions } from "./options.js";
export { RehydratingSaver, rehydrating } from "./saver.js";
