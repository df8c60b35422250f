/** Of those who call `serve`. docs/running.md says what each may do. */
export const ROLES = ["viewer", "operator", "compliance", "admin", "restore", "application", "monitor"] as const;
export type Role = (typeof ROLES)[number];
