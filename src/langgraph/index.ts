export {
  ColdthreadError,
  DamagedError,
  NotReadyError,
  RefusedError,
  UnavailableError,
  UsageError,
} from "../base/errors.js";
export { type RehydratingOptions, RehydratingSaver, rehydrating } from "./saver.js";
