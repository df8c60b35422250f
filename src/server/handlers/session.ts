import { forLog } from "../../base/errors.js";
import type { Context } from "../../core/context.js";
import { resolveSchemas } from "../../core/find-threads.js";
import { schemaEntries } from "../../core/select.js";
import { labelKeys } from "../../policy/labels.js";
import { ROUTES } from "../api/routes.js";
import { permissionsOf } from "../api/session.js";
import type { Caller, Http } from "../http/requests.js";
import type { Answer, Handlers, Services } from "./call.js";

type SessionRoute = "session" | "signInMethods" | "signIn" | "signOut" | "startOidc" | "finishOidc";

export function sessionHandlers({ authenticator, oidc }: Services): Handlers<SessionRoute> {
  return {
    session: ({ context, caller }) => describeSession(context, caller),

    signInMethods({ context }) {
      const settings = context.settings.server.oidc;
      return { oidc: settings ? { label: settings.label, url: ROUTES.startOidc.path } : null };
    },

    async signIn({ context, body, http }) {
      return describeSession(context, await authenticator.signIn(http, body.token.trim()));
    },

    async signOut({ http }) {
      await authenticator.signOut(http);
      return {};
    },

    startOidc({ context, query, http }) {
      return redirectTo(context, http, async () => (oidc ? oidc.start(http, query.next) : signInPage("failed")));
    },

    finishOidc({ context, http }) {
      return redirectTo(context, http, async () => {
        const outcome = (await oidc?.finish(http)) ?? { refused: "failed" };
        if ("why" in outcome) context.log.warn({}, `A sign-in was refused. ${outcome.why}`);
        if ("refused" in outcome) return signInPage(outcome.refused);
        await authenticator.openSession(http, outcome.identity);
        return `/${outcome.next}`;
      });
    },
  };
}

async function describeSession(context: Context, caller: Caller): Promise<Answer<"session">> {
  const schemas = await resolveSchemas(context, schemaEntries(context, {}));
  return { ...caller, permissions: permissionsOf(caller.roles), schemas, indexedKeys: labelKeys(context.settings) };
}

function signInPage(error: string): string {
  return `/#/sign-in?error=${error}`;
}

/** A browser is following these redirects, so a failure leads to the sign-in page rather than to an error in JSON. */
async function redirectTo({ log }: Context, http: Http, destination: () => Promise<string>): Promise<Response> {
  try {
    return http.redirect(await destination(), 303);
  } catch (error) {
    const code = Object(error).error;
    log.warn(
      { error: forLog(error), code: typeof code === "string" ? code.slice(0, 60) : undefined },
      "An OIDC sign-in failed",
    );
    return http.redirect(signInPage("failed"), 303);
  }
}
