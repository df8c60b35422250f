import type { JSX } from "preact";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  logo: "M12 2v20M3.3 7l17.4 10M3.3 17L20.7 7M9 3.5l3 2.5 3-2.5M9 20.5l3-2.5 3 2.5",
  overview: "M4 4h7v9H4zM4 17h7v3H4zM15 4h5v4h-5zM15 12h5v8h-5z",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  person: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8M4.5 20.5a7.5 5.5 0 0 1 15 0",
  moon: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5",
  sun: "M12 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8M12 2v2M12 20v2M2 12h2M20 12h2M5 5l1.5 1.5M17.5 17.5L19 19M5 19l1.5-1.5M17.5 6.5L19 5",
  plan: "M4 6h16v14H4zM4 10h16M8 3v4M16 3v4",
  runs: "M3 12h4l3-7 4 14 3-7h4",
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  journal: "M6 3h13v18H6zM3 8h4M3 16h4M11 8h4M11 12h4",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14M16 16l5 5",
  check: "M5 12.5l4.5 4.5L19 7.5",
  shield: "M12 3l8 3v6c0 4.5-3.5 7.5-8 9-4.5-1.5-8-4.5-8-9V6zM8.5 12l2.5 2.5 4.5-5",
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17v.1",
  info: `${RING}M12 11v5M12 8v.1`,
  question: `${RING}M9.5 9.5a2.5 2.5 0 1 1 3.5 2.3c-.7.4-1 .9-1 1.7M12 17v.1`,
  tool: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  branch: "M7 3v18M7 16c0-5 10-2 10-9V5M14 7.5l3-3 3 3",
  link: "M10 14a4 4 0 0 0 5.7 0l3-3A4 4 0 0 0 13 5.3l-1 1M14 10a4 4 0 0 0-5.7 0l-3 3A4 4 0 0 0 11 18.7l1-1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  restore: "M4 12a8 8 0 1 0 2.5-5.8L4 8.5M4 4v4.5h4.5",
  erase: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  pause: "M9 5v14M15 5v14",
  play: "M7 4.5l12 7.5-12 7.5z",
  archive: "M3 5h18v4H3zM5 9v11h14V9M10 13h4",
  left: "M15 6l-6 6 6 6",
  right: "M9 6l6 6-6 6",
  up: "M6 15l6-6 6 6",
  down: "M6 9l6 6 6-6",
  first: "M17 6l-6 6 6 6M7 6v12",
  last: "M7 6l6 6-6 6M17 6v12",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }): JSX.Element {
  return (
    <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
