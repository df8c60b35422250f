import type { Census, Scene } from "../../demo/tour.js";
import { renderTranscript } from "../../replay/transcript.js";
import { formatSize } from "../../settings/size.js";
import { counted, quoted } from "../../text.js";
import { row } from "../output.js";

const COLUMNS = [16, -7, -6, -9];
const BAR = 24;

export function describeScene(scene: Scene, color: boolean): string[] {
  const paint = (style: number, text: string): string => (color ? `\x1b[${style}m${text}\x1b[0m` : text);
  const heading = (text: string): string => `\n${paint(1, `▸ ${text}`)}`;
  const command = (text: string): string => paint(36, `  $ coldthread ${text}`);
  switch (scene.scene) {
    case "written":
      return [
        heading("A LangGraph support agent talks to its customers"),
        `  ${counted(scene.live.threads, "thread")}, with tool calls, a subgraph, approvals and a crash. The model is scripted.`,
      ];
    case "archived": {
      const line = (label: string, { threads, rows, bytes }: Census): string => {
        const cells = [label, `${threads}`, rows.toLocaleString("en-US"), formatSize(bytes)];
        return `  ${row(cells, COLUMNS)}  ${paint(32, bar(bytes / scene.before.bytes))}`;
      };
      return [
        heading("A worker archives them, reads each archive back, and only then deletes"),
        command("archive --queue --older-than 0s"),
        paint(2, `  ${row(["", "threads", "rows", "size"], COLUMNS)}`),
        line("Postgres before", scene.before),
        line("Postgres after", scene.after),
        line("Archive folder", scene.stored),
        `  ${counted(scene.kept, "thread")} stayed, because they wait for a person's approval.`,
      ];
    }
    case "frozen":
      return [
        heading("Even a paused approval can go, and come back"),
        command(`archive --queue --older-than 0s --include waiting --thread ${scene.threadId}`),
        `  Archived while asking ${quoted(scene.question ?? "")} Rows left: ${scene.rowsLeft}.`,
      ];
    case "restored":
      return [command(`restore --queue ${scene.threadId}`), `  ${counted(scene.rows, "row")} are back, all identical.`];
    case "resumed":
      return [
        `  The answer is ${quoted(scene.answer)}, and LangGraph carries on: ${scene.ran.join(" → ")}.`,
        `  The agent says ${paint(32, quoted(scene.reply))}`,
      ];
    case "replayed":
      return [
        heading("Archived again, it is replayed for an auditor, with nothing executed"),
        command(`replay ${scene.threadId}`),
        renderTranscript(scene.replay, { color })
          .trimEnd()
          .replace(/^(?=.)/gm, "  "),
      ];
  }
}

function bar(share: number): string {
  const eighths = Math.max(1, Math.round(8 * BAR * share));
  return `${"█".repeat(eighths >> 3)}${" ▏▎▍▌▋▊▉"[eighths % 8]}`.trimEnd();
}
