import type { Context } from "../../core/context.js";
import { resolveSchemas } from "../../core/find-threads.js";
import { schemaEntries } from "../../core/select.js";
import { labelKeys } from "../../policy/labels.js";
import type { Caller } from "../access/gate.js";
import { permissionsOf } from "../api/permissions.js";
import { ROUTES } from "../api/routes.js";
import { openApiDocument } from "../openapi.js";
import { forLog } from "../problems.js";
import { redirect } from "../replies.js";
import type { Answer, Handlers } from "./call.js";

export const sessionHandlers = {
  health: () => ({ status: "ok" }),
  openApi: () => openApiDocument(),
  session: ({ context, caller }) => sessionOf(context, caller),

  signInMethods({ context }) {
    const { oidc } = context.settings.server;
    return { oidc: oidc ? { label: oidc.label, url: ROUTES.startOidc.path } : null };
  },

  async signIn({ context, gate, request, response, body }) {
    return sessionOf(context, await gate.signIn(request, response, body.token.trim()));
  },

  async signOut({ gate, request, response }) {
    await gate.signOut(request, response);
    return {};
  },

  startOidc({ context, oidc, response, query }) {
    return toSignInOnFailure(context, async () => (oidc ? oidc.start(response, query.next) : signInPage("failed")));
  },

  finishOidc({ context, oidc, gate, request, response, url }) {
    return toSignInOnFailure(context, async () => {
      const outcome = (await oidc?.finish(request, response, url.search)) ?? { refused: "failed" };
      if ("why" in outcome) context.log.warn({}, `A sign-in was refused. ${outcome.why}`);
      if ("refused" in outcome) return signInPage(outcome.refused);
      await gate.openSession(request, response, outcome.identity);
      return `/${outcome.next}`;
    });
  },
} satisfies Partial<Handlers>;

async function sessionOf(context: Context, caller: Caller): Promise<Answer<"session">> {
  const schemas = await resolveSchemas(context, schemaEntries(context, {}));
  return { ...caller, permissions: permissionsOf(caller.roles), schemas, indexedKeys: labelKeys(context.settings) };
}

function signInPage(error: string): string {
  return `/#/sign-in?error=${error}`;
}

async function toSignInOnFailure({ log }: Context, destination: () => Promise<string>): Promise<Response> {
  try {
    return redirect(await destination());
  } catch (error) {
    const code = Object(error).error;
    log.warn(
      { error: forLog(error), code: typeof code === "string" ? code.slice(0, 60) : undefined },
      "An OIDC sign-in failed",
    );
    return redirect(signInPage("failed"));
  }
}
