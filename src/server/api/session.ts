import { z } from "zod";
import { ROLES, type Role } from "../../settings/settings.js";
import { time } from "./fields.js";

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

export const session = z
  .object({
    name: z.string().describe("As the journal has it."),
    roles: z.array(z.enum(ROLES)),
    permissions: z.array(z.enum(PERMISSIONS)),
    csrfToken: z.string().nullable().describe("Send it as `X-CSRF-Token` with every POST. Null for a bearer token."),
    expiresAt: time.nullable(),
    schemas: z.array(z.string()),
    indexedKeys: z.array(z.string()).describe("The label keys that `where` can use."),
  })
  .meta({ id: "Session" });
export type Session = z.infer<typeof session>;

export const signInMethods = z.object({
  oidc: z.object({ label: z.string(), url: z.string().describe("Send the browser there.") }).nullable(),
});

export const signIn = z.strictObject({
  token: z.string().describe("A named token, COLDTHREAD_API_TOKEN, or the code of a link `/#/sign-in?code=CODE`."),
});
