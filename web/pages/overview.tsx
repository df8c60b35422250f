import type { JSX } from "preact";
import { counted, printable } from "../../src/base/text.js";
import type { Attention, Measurement, Overview as OverviewData, Thread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { PAUSE, RESUME, SWEEP } from "../actions/jobs.js";
import { call } from "../api/client.js";
import { useLoad } from "../api/use-load.js";
import { count, moment, money, percent, sentence } from "../format.js";
import { href } from "../route.js";
import { Loaded } from "../ui/loaded.js";
import { Card, Facts, Figure, Loading, Notice, PageHead } from "../ui/parts.js";
import { SizeChart } from "../ui/size-chart.js";
import { When } from "../ui/text.js";
import { STATE_NAMES } from "../words.js";
import { RunBadge, resultOf } from "./runs.js";

const PLACES: Partial<Record<Attention["kind"], [label: string, href: string]>> = {
  damage: ["See the threads", href("threads", { only: "damaged" })],
  "sweep-failed": ["See the runs", href("runs")],
  "sweep-overdue": ["See the runs", href("runs")],
  "failed-jobs": ["See the jobs", href("runs")],
  "erasures-pending": ["See the erasures", href("holds")],
};

export function Overview(): JSX.Element {
  const load = useLoad("overview", (signal) => call("overview", { signal }), {
    again: ({ measured }) => (measured ? 30_000 : 1000),
  });
  return (
    <>
      <PageHead title="Overview" lead="Where your conversations are kept, and whether anything needs you.">
        {load.data && <ActionButton action={load.data.pause ? RESUME : PAUSE} />}
        <ActionButton action={SWEEP} look="primary" />
      </PageHead>
      <Loaded load={load} what="the overview">
        {(overview) => (
          <>
            <Needs attention={overview.attention} />
            {overview.measured ? <Figures measured={overview.measured} /> : <Loading what="Measuring the database" />}
            <div class="columns">
              <Card title="Size over time">
                <SizeChart history={overview.history} />
              </Card>
              <div class="stack">
                <Sweeps overview={overview} />
                {overview.measured && <States measured={overview.measured} />}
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

function Needs({ attention }: { attention: Attention[] }): JSX.Element {
  return (
    <section class="stack tight" aria-label="Needs attention">
      {attention.length === 0 && <Notice tone="good" title="Nothing needs attention" />}
      {attention.map(({ kind, severity, message }) => {
        const place = PLACES[kind];
        const action = place && <a href={place[1]}>{place[0]}</a>;
        const tone = severity === "error" ? "bad" : "warn";
        return <Notice key={message} tone={tone} title={printable(sentence(message))} action={action} />;
      })}
    </section>
  );
}

function Figures({ measured }: { measured: Measurement }): JSX.Element {
  const { hotBytes, coldBytes, sourceBytes, archives, verifiedArchives, verifiedWithinDays } = measured;
  const total = (place: "live" | "archived"): number =>
    Object.values(measured.threadsByState).reduce((sum, state) => sum + state[place], 0);
  return (
    <dl class="figures">
      <Figure label="In the live database" value={formatSize(hotBytes)}>
        {counted(total("live"), "thread")}, as sized on disk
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
        {count(verifiedArchives)} of {count(archives)} in the last {counted(verifiedWithinDays, "day")}
      </Figure>
    </dl>
  );
}

function Sweeps({ overview: { lastSweep, nextSweep, pause, holds } }: { overview: OverviewData }): JSX.Element {
  const last = lastSweep && (
    <>
      <When time={lastSweep.startedAt} /> <RunBadge run={lastSweep} />
      <div class="muted fine">{resultOf(lastSweep)}</div>
    </>
  );
  const next = nextSweep && (
    <>
      <When time={nextSweep} />
      <div class="muted fine">{pause ? "It will not run while deletion is paused" : moment(nextSweep)}</div>
    </>
  );
  return (
    <Card title="Sweeps" aside={<a href={href("plan")}>See the plan</a>}>
      <Facts
        facts={[
          ["Last", last ?? "None has run yet"],
          ["Next", next ?? "None is scheduled"],
          ["Holds in force", count(holds)],
        ]}
      />
    </Card>
  );
}

function States({ measured: { threadsByState } }: { measured: Measurement }): JSX.Element {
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
