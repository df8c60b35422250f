import { type JSX, render } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Session } from "../src/server/api/index.js";
import { ApiError, call, link } from "./api/client.js";
import { useLoad } from "./api/use-load.js";
import { SignIn } from "./pages/sign-in.js";
import { useRoute } from "./route.js";
import { restoreTheme } from "./theme.js";
import { Loaded } from "./ui/loaded.js";

/** Everything but the sign-in page is a file of its own, fetched once there is a session. */
function Door(): JSX.Element {
  const route = useRoute();
  const [visit, setVisit] = useState({ number: 0, ended: false });
  useEffect(() => {
    link.onSignedOut = () => setVisit({ number: visit.number + 1, ended: true });
  }, [visit]);
  const entry = useLoad(String(visit.number), async () => {
    const session = await currentSession();
    link.csrfToken = session?.csrfToken ?? null;
    return session && { session, ...(await import("./console.js")) };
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

restoreTheme();
render(<Door />, document.body);
