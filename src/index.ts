// Each name here is a promise: docs/library.md describes it, and test/docs/library.test.ts pins it.
export { archiveOnQueue, restoreOnQueue } from "../workers/requests.js";
export { runWorker, type WorkerOptions } from "../workers/worker.js";
export type { Hold } from "./catalog/holds.js";
export {
  ColdthreadError,
  DamagedError,
  KeyError,
  NotFoundError,
  NotReadyError,
  RefusedError,
  UnavailableError,
  UsageError,
} from "./errors.js";
export { type ArchiveRequest, archive } from "./operations/archive.js";
export { threads } from "./operations/browse.js";
export { type Context, type ContextOptions, createContext } from "./operations/context.js";
export { type DoctorReport, doctor } from "./operations/doctor.js";
export { type DrillReport, type DrillRequest, drill } from "./operations/drill.js";
export {
  cancelErasure,
  cancelErasures,
  type EraseRequest,
  erase,
  eraseAll,
  erasePending,
  pendingErasures,
} from "./operations/erase.js";
export type { ErasureReceipt, Receipt } from "./operations/erasing/receipt.js";
export { openFolderSink } from "./operations/evidence/folder-sink.js";
export type { BundleSink } from "./operations/evidence/sink.js";
export { type ExpireReport, expire } from "./operations/expire.js";
export { type ExportReport, type ExportRequest, exportBundle } from "./operations/export.js";
export { type ExtendReport, type ExtendRequest, extend } from "./operations/extend.js";
export { forget } from "./operations/forget.js";
export { type GuardStatus, guardStatus, setGuard } from "./operations/guard.js";
export {
  type HoldReport,
  type HoldRequest,
  listHolds,
  placeHold,
  type ReleaseReport,
  releaseHold,
} from "./operations/hold.js";
export { init } from "./operations/init.js";
export { type JournalFilter, type ListedEntry, listJournal } from "./operations/journal/list.js";
export { publishJournal } from "./operations/journal/publish.js";
export { type JournalVerdict, verifyJournal } from "./operations/journal/verify.js";
export { list, show } from "./operations/list.js";
export { pause, resume } from "./operations/pause.js";
export type { PlannedThread } from "./operations/plan/totals.js";
export { type PlanRequest, type PlanSummary, plan } from "./operations/plan.js";
export type { RebuildReport } from "./operations/rebuild/report.js";
export { type RebuildRequest, rebuild } from "./operations/rebuild.js";
export { erasureReceipt, erasureReceipts } from "./operations/receipts.js";
export { type ReindexReport, reindex } from "./operations/reindex.js";
export { replay } from "./operations/replay.js";
export type { Report, ReportLine } from "./operations/report/model.js";
export { report } from "./operations/report.js";
export { type RestoreReport, type RestoreRequest, restore } from "./operations/restore.js";
export type { Progress, Watch } from "./operations/results/outcomes.js";
export { runs } from "./operations/runs.js";
export { type SearchHit, search } from "./operations/search.js";
export type { Selection } from "./operations/selection/select.js";
export type { ThreadSummary } from "./operations/selection/summaries.js";
export { type Stats, stats } from "./operations/stats.js";
export type { SweepReport } from "./operations/sweep/report.js";
export { addToken, listTokens, revokeToken } from "./operations/tokens.js";
export { type VerifyReport, type VerifyRequest, verify } from "./operations/verify.js";
export { type BundleVerdict, verifyBundle } from "./operations/verify-bundle.js";
export type { Replay } from "./replay/model.js";
export { type RunningServer, type ServeOptions, serve } from "./server/serve.js";
export { loadSettings, type SettingsInput } from "./settings/load.js";
export type { Settings } from "./settings/settings.js";
