export {
  ColdthreadError,
  DamagedError,
  NotReadyError,
  RefusedError,
  UnavailableError,
  UsageError,
} from "../base/errors.js";
export type { RehydratingOptions } from "./options.js";
export { RehydratingSaver, rehydrating } from "./saver.js";
