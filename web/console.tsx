import type { JSX } from "preact";
import { useErrorBoundary, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Permission, Session } from "../src/server/api/index.js";
import { Actions } from "./actions/dialog.js";
import { call } from "./base/client.js";
import { capitalise } from "./base/format.js";
import { CurrentPlace, restoreScroll } from "./base/place.js";
import { href, type Route } from "./base/route.js";
import { CurrentSession, useSession } from "./base/session.js";
import { isDark, switchTheme } from "./base/theme.js";
import { Holds } from "./pages/holds.js";
import { Journal } from "./pages/journal.js";
import { Overview } from "./pages/overview.js";
import { PersonPage } from "./pages/person.js";
import { Plan } from "./pages/plan.js";
import { ReplayPage } from "./pages/replay.js";
import { RunPage } from "./pages/run.js";
import { Runs } from "./pages/runs.js";
import { Threads } from "./pages/threads.js";
import { Freshness } from "./ui/freshness.js";
import { Icon, type IconName } from "./ui/icon.js";
import { Failure } from "./ui/loaded.js";
import { PageHead } from "./ui/parts.js";
import { UserText } from "./ui/text.js";

interface Page {
  View(props: { query: URLSearchParams }): JSX.Element;
  needs: Permission;
  menu?: [label: string, icon: IconName];
}

const PAGES = new Map<string, Page>([
  ["", { View: Overview, needs: "view", menu: ["Overview", "overview"] }],
  ["threads", { View: Threads, needs: "view", menu: ["Threads", "chat"] }],
  ["replay", { View: ReplayPage, needs: "read" }],
  ["person", { View: PersonPage, needs: "view", menu: ["People", "person"] }],
  ["plan", { View: Plan, needs: "view", menu: ["Plan", "plan"] }],
  ["runs", { View: Runs, needs: "view", menu: ["Runs", "runs"] }],
  ["run", { View: RunPage, needs: "view" }],
  ["holds", { View: Holds, needs: "view", menu: ["Holds", "lock"] }],
  ["journal", { View: Journal, needs: "audit", menu: ["Journal", "journal"] }],
]);

/** The menu entry that a page without one belongs to. */
const SECTIONS = new Map([
  ["replay", "threads"],
  ["run", "runs"],
]);
/** The parts of a page's address that name what it is about. With other values it is another page. */
const SUBJECTS = new Map([
  ["replay", ["schema", "thread"]],
  ["run", ["job"]],
]);

interface Props {
  session: Session;
  route: Route;
  onSignedOut(): void;
}

export function Console({ session, route, onSignedOut }: Props): JSX.Element {
  const main = useRef<HTMLElement>(null);
  const [problem, setProblem] = useState<Error>();
  const pageKey = [route.page, ...(SUBJECTS.get(route.page) ?? []).map((name) => route.query.get(name))].join(" ");
  // As after a page load: a screen reader starts at the new content, and so does Tab.
  useLayoutEffect(() => {
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [pageKey]);
  useLayoutEffect(() => restoreScroll(route.place), [route.place]);

  return (
    <CurrentSession.Provider value={session}>
      <MenuBar page={route.page} signOut={() => void call("signOut").then(onSignedOut, setProblem)} />
      <main ref={main} tabIndex={-1} class={route.page === "replay" ? "page wide" : "page"}>
        {problem && <Failure error={problem} title="You are still signed in" />}
        <CurrentPlace.Provider value={route.place}>
          <Freshness>
            <Actions key={pageKey}>
              <Content route={route} />
            </Actions>
          </Freshness>
        </CurrentPlace.Provider>
      </main>
    </CurrentSession.Provider>
  );
}

function Content({ route }: { route: Route }): JSX.Element {
  const { may, roles } = useSession();
  const [crash, retry] = useErrorBoundary();
  const page = PAGES.get(route.page);
  if (crash) return <Failure error={crash} title="This page could not be shown" retry={retry} />;
  if (![...PAGES.values()].some(({ needs }) => may(needs))) {
    const lead = `It is for programs that call the API (${roles.join(", ")}). Sign out, and ask whoever runs coldthread for a viewer, operator or compliance role.`;
    return <PageHead title="You are signed in, but your role has no pages" lead={lead} />;
  }
  if (!page) return <PageHead title="There is no such page" lead="Check the address, or choose a page above." />;
  if (!may(page.needs)) {
    return <PageHead title="Your role does not include this page" lead="Ask whoever runs coldthread for access." />;
  }
  return <page.View query={route.query} />;
}

function MenuBar({ page, signOut }: { page: string; signOut(): void }): JSX.Element {
  const { name, roles, may } = useSession();
  const [dark, setDark] = useState(isDark);
  const section = SECTIONS.get(page) ?? page;
  const themeLabel = dark ? "Use the light theme" : "Use the dark theme";
  const toggle = (): void => {
    switchTheme();
    setDark(isDark());
  };
  return (
    <header class="bar">
      <a class="brand" href={href("")}>
        <Icon name="logo" />
        coldthread
      </a>
      <nav aria-label="Main">
        {[...PAGES].map(
          ([path, { menu, needs }]) =>
            menu &&
            may(needs) && (
              <a key={path} href={href(path)} aria-current={path === section ? "page" : undefined}>
                <Icon name={menu[1]} />
                {menu[0]}
              </a>
            ),
        )}
      </nav>
      <div class="who">
        <UserText text={name} />
        <span class="muted">{capitalise(roles.join(", "))}</span>
      </div>
      <button type="button" class="square quiet" aria-label={themeLabel} title={themeLabel} onClick={toggle}>
        <Icon name={dark ? "sun" : "moon"} />
      </button>
      <button type="button" class="square quiet" aria-label="Sign out" title="Sign out" onClick={signOut}>
        <Icon name="leave" />
      </button>
    </header>
  );
}
