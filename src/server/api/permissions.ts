import { ROLES, type Role } from "../../settings/roles.js";

export { ROLES, type Role };

export const PERMISSIONS = [
  /** The overview, the lists of threads, holds, runs and jobs, and the plan. No conversation text. */
  "view",
  /** Replay, and search by content. */
  "read",
  "restore",
  "forget",
  /** Start a sweep, retry a job, and resume deletion. */
  "operate",
  "pause",
  "verify",
  "hold",
  "erase",
  "export",
  /** The journal and the report. */
  "audit",
  "metrics",
] as const;
export type Permission = (typeof PERMISSIONS)[number];

/** Who may call a route. `public`: anyone. `signed-in`: any caller with a credential. */
export type Rule = Permission | "signed-in" | "public";

const GRANTS: Record<Role, readonly Permission[]> = {
  viewer: ["view", "read", "metrics"],
  operator: ["view", "read", "metrics", "restore", "forget", "operate", "pause", "verify"],
  compliance: ["view", "read", "metrics", "restore", "pause", "verify", "hold", "erase", "export", "audit"],
  admin: PERMISSIONS,
  restore: ["restore"],
  application: ["restore", "forget"],
  monitor: ["metrics"],
};

export function permissionsOf(roles: readonly Role[]): Permission[] {
  return PERMISSIONS.filter((permission) => roles.some((role) => GRANTS[role]?.includes(permission)));
}
