import { z } from "zod";
import { time } from "./common.js";
import { PERMISSIONS, ROLES } from "./permissions.js";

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
