import { type JSX, render } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Session } from "../src/server/api/index.js";
import { ApiError, call, connection, noAnswer } from "./base/client.js";
import { useRoute } from "./base/route.js";
import { restoreTheme } from "./base/theme.js";
import { useLoad } from "./base/use-load.js";
import { SignIn } from "./pages/sign-in.js";
import { Loaded } from "./ui/loaded.js";

/** Shows the sign-in page or the console. The console is a bundle of its own, fetched once there is a session. */
function App(): JSX.Element {
  const route = useRoute();
  const [visit, setVisit] = useState({ number: 0, ended: false });
  useEffect(() => {
    connection.onSignedOut = () => setVisit({ number: visit.number + 1, ended: true });
  }, [visit]);
  const entry = useLoad(String(visit.number), async () => {
    const session = await currentSession();
    connection.csrfToken = session?.csrfToken ?? null;
    return session && { session, ...(await import("./console.js").catch(reloadWhenBack)) };
  });
  const again = (): void => setVisit({ number: visit.number + 1, ended: false });

  if (entry.data && route.page !== "sign-in") {
    return <entry.data.Console session={entry.data.session} route={route} onSignedOut={again} />;
  }
  return (
    <main class="door">
      <Loaded load={entry} what="coldthread">
        {() => <SignIn route={route} ended={visit.ended} onSignedIn={again} />}
      </Loaded>
    </main>
  );
}

function currentSession(): Promise<Session | null> {
  return call("session").catch((error: unknown) => {
    if (error instanceof ApiError && error.code === "unauthenticated") return null;
    throw error;
  });
}

/** A browser never fetches a module again that it once failed to, so only a new page load can recover. */
function reloadWhenBack(cause: unknown): never {
  if (bundleFailed) location.reload();
  bundleFailed = true;
  throw noAnswer(cause);
}
let bundleFailed = false;

restoreTheme();
render(<App />, document.body);
