import type { ComponentChildren, JSX } from "preact";
import { ApiError, isOutage } from "../base/client.js";
import type { Load, Page, Pages } from "../base/use-load.js";
import { Loading, Notice } from "./parts.js";
import { ErrorMessage } from "./text.js";

const TITLES: Record<string, string> = {
  forbidden: "Your role does not allow this",
  "not-found": "Not found",
  damaged: "An archive is damaged",
  "not-ready": "The archive is being fetched from cold storage",
  refused: "Refused",
  unreachable: "No connection",
};

export function Failure({ error, title, retry }: { error: Error; title: string; retry?(): void }): JSX.Element {
  const code = error instanceof ApiError ? error.code : "";
  const again = retry && code !== "usage" && (
    <button type="button" onClick={retry}>
      Try again
    </button>
  );
  return (
    <div role="alert">
      <Notice tone={code === "not-ready" ? "info" : "bad"} title={TITLES[code] ?? title} action={again}>
        <div>
          <ErrorMessage message={error.message} />
          {retry && isOutage(error) && " This page keeps trying by itself."}
        </div>
      </Notice>
    </div>
  );
}

interface LoadedProps<T> {
  load: Load<T>;
  /** Such as "the holds". */
  what: string;
  children(data: T): ComponentChildren;
}

export function Loaded<T>({ load: { data, error, retry }, what, children }: LoadedProps<T>): ComponentChildren {
  if (error) return <Failure error={error} title={`Could not load ${what}`} retry={retry} />;
  return data === undefined ? <Loading what={`Loading ${what}`} /> : children(data);
}

type PagedProps<P extends Page> = LoadedProps<P> & { load: Pages<P>; empty: JSX.Element };

export function Paged<P extends Page>({ load, what, empty, children }: PagedProps<P>): JSX.Element {
  const { number, data, turn } = load;
  const none = number === 1 ? empty : <p class="empty">There are no more.</p>;
  return (
    <>
      <Loaded load={load} what={what}>
        {(page) => (page.items.length === 0 ? none : children(page))}
      </Loaded>
      {(number > 1 || data?.nextCursor) && (
        <nav class="pager" aria-label={`Pages of ${what}`}>
          <span class="muted" role="status">
            Page {number}
          </span>
          <button type="button" aria-disabled={number === 1} onClick={() => turn("back")}>
            Previous
          </button>
          <button type="button" aria-disabled={!data?.nextCursor} onClick={() => turn("on")}>
            Next
          </button>
        </nav>
      )}
    </>
  );
}
