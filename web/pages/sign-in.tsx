import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import { ApiError, call } from "../base/client.js";
import { href, queryString, type Route } from "../base/route.js";
import { useLoad } from "../base/use-load.js";
import { Icon } from "../ui/icon.js";
import { Notice, useTitle } from "../ui/parts.js";

const PROVIDER_ERRORS = new Map([
  ["no-role", "Your account has no role in coldthread. Ask whoever runs it for access."],
  [
    "too-many-groups",
    "Your account is in too many groups for its role to be read. Ask whoever runs coldthread to see its log.",
  ],
  ["expired", "Signing in took too long. Try again."],
  ["failed", "Your organisation's sign-in did not succeed. Try again."],
]);
const WRONG_TOKEN = "That token is not valid. Check that all of it was copied, or ask for a new one.";
const USED_LINK = "That link has been used, or has expired. Sign in with a token, or ask for a new link.";

interface Props {
  route: Route;
  /** A session ended while it was in use. */
  ended: boolean;
  onSignedIn(): void;
}

export function SignIn({ route: { page, query }, ended, onSignedIn }: Props): JSX.Element {
  useTitle("Sign in");
  const oidc = useLoad("methods", (signal) => call("signInMethods", { signal })).data?.oidc;
  const [problem, setProblem] = useState(PROVIDER_ERRORS.get(query.get("error") ?? ""));
  const [busy, setBusy] = useState(false);
  // Whoever followed a link to some page is taken there afterwards.
  const next = page === "sign-in" ? href("") : location.hash || href("");

  const signIn = async (token: string, ifWrong: string): Promise<void> => {
    setBusy(true);
    setProblem(undefined);
    try {
      await call("signIn", { body: { token } });
      location.replace(next);
      onSignedIn();
    } catch (error) {
      setProblem(error instanceof ApiError && error.code === "unauthenticated" ? ifWrong : (error as Error).message);
      setBusy(false);
    }
  };
  const code = page === "sign-in" ? query.get("code") : null;
  useEffect(() => {
    if (code === null) return;
    history.replaceState(null, "", href("sign-in"));
    void signIn(code, USED_LINK);
  }, [code]);

  const submit = (event: Event): void => {
    event.preventDefault();
    const token = String(new FormData(event.currentTarget as HTMLFormElement).get("token"));
    if (!busy) void signIn(token.trim(), WRONG_TOKEN);
  };

  return (
    <form class="card sign-in" onSubmit={submit}>
      <span class="brand">
        <Icon name="logo" />
        coldthread
      </span>
      <div>
        <h1>Sign in</h1>
        <p class="muted">Find, replay and protect your agents' conversations.</p>
      </div>
      <div role="alert">
        {problem && <Notice tone="bad" title={problem} />}
        {ended && !problem && <Notice tone="info" title="Your session has ended. Sign in to carry on." />}
      </div>
      {oidc && (
        <>
          <a class="button primary" href={`${oidc.url}${queryString({ next })}`}>
            {/^sign in/i.test(oidc.label) ? oidc.label : `Sign in with ${oidc.label}`}
          </a>
          <p class="divider">or</p>
        </>
      )}
      <label class="field">
        Access token
        <input name="token" type="password" required autocomplete="current-password" />
      </label>
      <button type="submit" class={oidc ? undefined : "primary"} aria-disabled={busy}>
        {busy ? "Signing in…" : "Sign in"}
      </button>
      <p class="muted fine">Whoever runs coldthread can give you a token. What you read and do is put on record.</p>
    </form>
  );
}
