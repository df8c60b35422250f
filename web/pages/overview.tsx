import type { JSX } from "preact";
import { useContext, useState } from "preact/hooks";
import { counted, printable } from "../../src/base/text.js";
import type { Attention, Measurement, Overview as OverviewData, Run, Thread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { SWEEP } from "../actions/jobs.js";
import { lift, PAUSE, PauseText } from "../actions/pauses.js";
import { call } from "../base/client.js";
import { clock, count, dateAndTime, day, money, percent } from "../base/format.js";
import { href } from "../base/route.js";
import { useLoad } from "../base/use-load.js";
import { PageIsStale } from "../ui/freshness.js";
import { Loaded } from "../ui/loaded.js";
import { Card, Empty, Facts, Figure, Loading, Notice, PageHead } from "../ui/parts.js";
import { nextAttemptOf, RunBadge, resultOf, runHref } from "../ui/runs.js";
import { ErrorMessage, When } from "../ui/text.js";
import { STATE_NAMES } from "../ui/threads.js";

const ATTENTION_LINKS: Partial<Record<Attention["kind"], [label: string, href: string]>> = {
  damage: ["See the threads", href("threads", { only: "damaged" })],
  "sweep-overdue": ["See the runs", href("runs")],
  "failed-jobs": ["See the jobs", href("runs")],
  "erasures-pending": ["See the erasures", href("holds")],
};

export function Overview(): JSX.Element {
  const load = useLoad("overview", (signal) => call("overview", { signal }), {
    again: ({ measured, attention }) => (measured || hasNoFigures(attention) ? 15_000 : 1000),
  });
  const stale = useContext(PageIsStale);
  return (
    <>
      <PageHead title="Overview" lead="Where your conversations are kept, and whether anything needs you.">
        <ActionButton action={PAUSE} />
        <ActionButton action={SWEEP} look="primary" />
      </PageHead>
      <Loaded load={load} what="the overview">
        {(overview) => (
          <>
            <NeedsAttention overview={overview} stale={stale} />
            {overview.measured ? (
              <Figures measured={overview.measured} />
            ) : (
              !hasNoFigures(overview.attention) && <Loading what="Measuring the database" />
            )}
            <div class="columns">
              <Card title="Size over time">
                <SizeChart history={overview.history} />
              </Card>
              <div class="stack">
                <Sweeps overview={overview} />
                {overview.measured && <ThreadsByState measured={overview.measured} />}
              </div>
            </div>
            {overview.measured && (
              <p class="muted fine">
                Sizes and counts were measured <When time={overview.measured.at} />.
              </p>
            )}
          </>
        )}
      </Loaded>
    </>
  );
}

function hasNoFigures(attention: Attention[]): boolean {
  return attention.some(({ kind }) => kind === "not-measured" || kind === "cannot-sweep");
}

function NeedsAttention({ overview, stale }: { overview: OverviewData; stale: boolean }): JSX.Element {
  const { attention, pauses, sweeps } = overview;
  return (
    <section class="stack tight" aria-label="Needs attention">
      {attention.length === 0 && !stale && <AllClear sweeps={sweeps} />}
      {pauses.map((pause) => (
        <Notice
          key={pause.id}
          tone="warn"
          title="Deletion is paused"
          action={<ActionButton action={lift(pause, pauses.length - 1)} look="small" />}
        >
          <PauseText pause={pause} />
        </Notice>
      ))}
      {attention.map(({ kind, severity, message }) => {
        if (kind === "paused") return null;
        const ofRun = (kind === "sweep-failed" || kind === "sweep-unfinished") && sweeps.run;
        const [title, detail] = splitHeadline(message);
        const link = ofRun ? ["See the run", runHref(ofRun)] : ATTENTION_LINKS[kind];
        const action = link && <a href={link[1]}>{link[0]}</a>;
        const tone = severity === "error" ? "bad" : "warn";
        return (
          <Notice key={message} tone={tone} title={title} action={action}>
            {detail && (
              <div>
                <ErrorMessage message={detail} /> {ofRun && nextAttemptOf(ofRun)}
              </div>
            )}
          </Notice>
        );
      })}
    </section>
  );
}

/** What happened, and then its cause and the next step. */
function splitHeadline(message: string): [title: string, detail: string] {
  const [, title = message, detail = ""] = /^(.*?)(?:[.:] (.*)|\.)?$/s.exec(message) ?? [];
  return [printable(title), detail];
}

/** Green only once a sweep has shown that sweeping works. */
function AllClear({ sweeps: { state, message } }: Pick<OverviewData, "sweeps">): JSX.Element {
  if (state !== "ok") {
    return <Notice tone="info" title={message} action={<a href={href("plan")}>See what it would do</a>} />;
  }
  return (
    <Notice tone="good" title="Nothing needs attention">
      <p>{message}</p>
    </Notice>
  );
}

function Figures({ measured }: { measured: Measurement }): JSX.Element {
  const {
    hotBytes,
    reclaimableBytes = 0,
    coldBytes,
    sourceBytes,
    archives,
    verifiedArchives,
    verifiedWithinDays,
  } = measured;
  const total = (where: "live" | "archived"): number =>
    Object.values(measured.threadsByState).reduce((sum, state) => sum + state[where], 0);
  return (
    <dl class="figures">
      <Figure label="In the live database" value={formatSize(hotBytes)}>
        {counted(total("live"), "thread")}, as sized on disk
        {reclaimableBytes > 0 && (
          <>
            . <code>coldthread reclaim</code> would return about {formatSize(reclaimableBytes)}
          </>
        )}
      </Figure>
      <Figure label="In the archive" value={formatSize(coldBytes)}>
        {counted(total("archived"), "thread")}
        {coldBytes > 0 && `, ${(sourceBytes / coldBytes).toFixed(1)} times smaller`}
      </Figure>
      <Figure label="Moved out of the database" value={formatSize(measured.coldSourceBytes)}>
        {measured.monthlySavings > 0
          ? `Saves ${money(measured.monthlySavings, measured.currency)} a month`
          : "No saving yet"}
      </Figure>
      <Figure label="Archives verified" value={archives > 0 ? percent(verifiedArchives, archives) : "None yet"}>
        {archives > 0 &&
          `${count(verifiedArchives)} of ${count(archives)} in the last ${counted(verifiedWithinDays, "day")}`}
      </Figure>
    </dl>
  );
}

function RunSummary({ run }: { run: Run }): JSX.Element {
  return (
    <>
      <a href={runHref(run)}>
        <When time={run.startedAt} />
      </a>{" "}
      <RunBadge run={run} />
      <div class="muted fine">{resultOf(run)}</div>
    </>
  );
}

function Sweeps({ overview }: { overview: OverviewData }): JSX.Element {
  const { lastSweep, nextSweep, pause, holds, sweeps } = overview;
  const judged = sweeps.run?.id === lastSweep?.id ? null : sweeps.run;
  const next = nextSweep && (
    <>
      <When time={nextSweep} />
      <div class="muted fine">{pause ? "It will not run while deletion is paused" : dateAndTime(nextSweep)}</div>
    </>
  );
  return (
    <Card title="Sweeps" aside={<a href={href("plan")}>See the plan</a>}>
      <Facts
        facts={[
          ["Last", lastSweep ? <RunSummary run={lastSweep} /> : "None has run yet"],
          [
            judged?.slot ? "Last scheduled" : judged?.status === "done" ? "Last finished" : "Last full",
            judged && <RunSummary run={judged} />,
          ],
          ["Next", next ?? "None is scheduled"],
          ["Holds in force", count(holds)],
        ]}
      />
    </Card>
  );
}

function ThreadsByState({ measured: { threadsByState } }: { measured: Measurement }): JSX.Element {
  const states = Object.keys(STATE_NAMES) as Thread["state"][];
  return (
    <Card title="Threads by state">
      <table class="compact">
        <thead>
          <tr>
            <th scope="col">State</th>
            <th scope="col" class="number">
              Live
            </th>
            <th scope="col" class="number">
              Archived
            </th>
          </tr>
        </thead>
        <tbody>
          {states.map((state) => (
            <tr key={state}>
              <td class="main">
                <a href={href("threads", { state })}>{STATE_NAMES[state]}</a>
              </td>
              <td class="number">{count(threadsByState[state].live)}</td>
              <td class="number">{count(threadsByState[state].archived)}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </Card>
  );
}

const SERIES = [
  ["hotBytes", "hot", "Live database"],
  ["coldBytes", "cold", "Archive"],
] as const;
const LINES = [4, 3, 2, 1, 0];

function SizeChart({ history }: Pick<OverviewData, "history">): JSX.Element {
  const [pointed, setPointed] = useState<number>();
  const [first, last] = [history[0], history.at(-1)];
  if (!first || !last || first.at === last.at) {
    return (
      <Empty icon="runs" title="No history yet">
        Sizes are measured from time to time, and drawn here from the second measurement on.
      </Empty>
    );
  }
  const start = Date.parse(first.at);
  const xs = history.map(({ at }) => (100 * (Date.parse(at) - start)) / (Date.parse(last.at) - start));
  const step = roundedUp(Math.max(1000, ...history.flatMap(({ hotBytes, coldBytes }) => [hotBytes, coldBytes])) / 4);
  const shown = history[pointed ?? -1] ?? last;
  const label = day(first.at) === day(last.at) ? (time: string) => `${clock(time)} UTC` : day;
  const summary = SERIES.map(([key, , name]) => `${name}: from ${formatSize(first[key])} to ${formatSize(last[key])}`);

  const point = (event: PointerEvent): void => {
    const { left, width } = (event.currentTarget as Element).getBoundingClientRect();
    const distances = xs.map((x) => Math.abs(x - (100 * (event.clientX - left)) / width));
    setPointed(distances.indexOf(Math.min(...distances)));
  };

  return (
    <div class="chart">
      <div class="legend">
        {SERIES.map(([key, colour, name]) => (
          <span key={key}>
            <span class={`dot ${colour}`} /> {name} <strong>{formatSize(shown[key])}</strong>
          </span>
        ))}
        <span class="muted">{dateAndTime(shown.at)}</span>
      </div>
      <div class="scale muted fine" aria-hidden="true">
        {LINES.map((line) => (
          <span key={line}>{formatSize(line * step)}</span>
        ))}
      </div>
      <div class="plot" onPointerMove={point} onPointerLeave={() => setPointed(undefined)}>
        <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label={summary.join(". ")}>
          <path class="grid" d={LINES.map((line) => `M0 ${25 * line}h100`).join("")} />
          {SERIES.map(([key, colour]) => {
            const line = history.map((size, index) => `${xs[index]} ${100 - (25 * size[key]) / step}`).join("L");
            return (
              <g key={key} class={colour}>
                <path class="area" d={`M0 100L${line}V100z`} />
                <path class="curve" d={`M${line}`} />
              </g>
            );
          })}
          {pointed !== undefined && <path class="pointer" d={`M${xs[pointed]} 0v100`} />}
        </svg>
      </div>
      <div class="dates muted fine">
        <span>{label(first.at)}</span>
        <span>{label(last.at)}</span>
      </div>
    </div>
  );
}

function roundedUp(value: number): number {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 1.5, 2, 2.5, 5].find((factor) => factor * power >= value) ?? 10);
}
