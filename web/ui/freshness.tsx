import { type ComponentChildren, createContext, type JSX } from "preact";
import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { ApiError, call, connection } from "../base/client.js";
import { dateAndTime } from "../base/format.js";
import { ReportStale, Revision, type Staleness, useLoad } from "../base/use-load.js";
import { Notice } from "./parts.js";
import { ErrorMessage } from "./text.js";

const CHECK_EVERY_MS = 10_000;

export const PageIsStale = createContext(false);

/**
 * Says when anything on the page is out of date. It checks the connection itself, since most pages read only once, and
 * has them read again when the connection is back.
 */
export function Freshness({ children }: { children: ComponentChildren }): JSX.Element {
  const [reported, setReported] = useState<Staleness[]>([]);
  const report = useCallback((stale: Staleness) => {
    setReported((all) => [...all, stale]);
    return () => setReported((all) => all.filter((other) => other !== stale));
  }, []);
  const check = useLoad("connection", checkSession, { again: () => CHECK_EVERY_MS });
  const [openedAt] = useState(() => new Date().toISOString());
  const lost = check.stale ?? (check.error && { readAt: openedAt, error: check.error });
  const recoveries = useRecoveries(lost !== undefined);
  const [oldest] = [...reported, ...(lost ? [lost] : [])].sort((a, b) => a.readAt.localeCompare(b.readAt));
  return (
    <>
      <div class="stale" role="status">
        {oldest && (
          <Notice tone="warn" title="This page is out of date">
            <p>
              It was last up to date at {dateAndTime(oldest.readAt)}, and keeps trying by itself.{" "}
              <ErrorMessage message={oldest.error.message} />
            </p>
          </Notice>
        )}
      </div>
      <PageIsStale.Provider value={oldest !== undefined}>
        <ReportStale.Provider value={report}>
          <Revision.Provider value={recoveries}>{children}</Revision.Provider>
        </ReportStale.Provider>
      </PageIsStale.Provider>
    </>
  );
}

async function checkSession(signal: AbortSignal): Promise<void> {
  await call("session", { signal }).catch((error: unknown) => {
    if (!(error instanceof ApiError && error.code === "unauthenticated")) throw error;
    connection.onSignedOut();
  });
}

/** How many times `lost` has ended. */
function useRecoveries(lost: boolean): number {
  const [recoveries, setRecoveries] = useState(0);
  const wasLost = useRef(false);
  useEffect(() => {
    if (wasLost.current && !lost) setRecoveries((last) => last + 1);
    wasLost.current = lost;
  }, [lost]);
  return recoveries;
}
