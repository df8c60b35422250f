// Each name here is a promise: docs/library.md describes it, and test/docs/library.test.ts pins it.
export { archiveOnQueue, restoreOnQueue } from "../workers/requests.js";
export { searchOnQueue } from "../workers/search-job.js";
export { runWorker, type WorkerOptions } from "../workers/worker.js";
export {
  ColdthreadError,
  DamagedError,
  KeyError,
  NotFoundError,
  NotReadyError,
  RefusedError,
  UnavailableError,
  UsageError,
} from "./base/errors.js";
export type { Hold } from "./catalog/holds.js";
export type { BundleSink } from "./compliance/bundle.js";
export { openFolderSink } from "./compliance/bundle.js";
export { type EraseRequest, erase, eraseAll } from "./compliance/erase.js";
export { cancelErasure, cancelErasures, erasePending, pendingErasures } from "./compliance/erase-pending.js";
export { type ExpireReport, expire } from "./compliance/expire.js";
export { type ExportReport, type ExportRequest, exportBundle } from "./compliance/export.js";
export { type ExtendReport, type ExtendRequest, extend } from "./compliance/extend.js";
export { forget } from "./compliance/forget.js";
export {
  type HoldReport,
  type HoldRequest,
  listHolds,
  placeHold,
  type ReleaseReport,
  releaseHold,
} from "./compliance/hold.js";
export { type JournalFilter, type ListedEntry, listJournal } from "./compliance/list-journal.js";
export type { ErasureReceipt, Receipt } from "./compliance/receipts.js";
export { erasureReceipt, erasureReceipts } from "./compliance/receipts.js";
export type { Report, ReportLine } from "./compliance/report.js";
export { report } from "./compliance/report.js";
export { type BundleVerdict, verifyBundle } from "./compliance/verify-bundle.js";
export { type JournalVerdict, verifyJournal } from "./compliance/verify-journal.js";
export { list, show, threads } from "./core/browse.js";
export type { Context } from "./core/context.js";
export { type ContextOptions, createContext } from "./core/create-context.js";
export type { ThreadSummary } from "./core/describe-threads.js";
export { init } from "./core/init.js";
export { publishJournal } from "./core/journal.js";
export type { Progress, Watch } from "./core/outcomes.js";
export { pause, resume } from "./core/pause.js";
export { type ReindexReport, reindex } from "./core/reindex.js";
export type { Selection } from "./core/select.js";
export { type DoctorReport, doctor } from "./doctor/doctor.js";
export { type ExtractReport, type ExtractRequest, extract } from "./extract/extract.js";
export { type DrillReport, type DrillRequest, drill } from "./maintenance/drill.js";
export { type GuardStatus, guardStatus, setGuard } from "./maintenance/guard.js";
export { runs, type Stats, stats } from "./maintenance/stats.js";
export { addToken, listTokens, revokeToken } from "./maintenance/tokens.js";
export { type VerifyReport, type VerifyRequest, verify } from "./maintenance/verify.js";
export { type RebuildRequest, rebuild } from "./rebuild/rebuild.js";
export type { RebuildReport } from "./rebuild/report.js";
export { type ReclaimReport, type ReclaimRequest, reclaim } from "./reclaim/reclaim.js";
export type { Replay } from "./replay/model.js";
export { replay } from "./replay/replay.js";
export { type SearchHit, type SearchReport, search } from "./replay/search.js";
export type { SearchQuery } from "./replay/search-rows.js";
export { type RestoreReport, type RestoreRequest, restore } from "./restore/restore.js";
export { type RunningServer, type ServeOptions, serve } from "./server/serve.js";
export { loadSettings, type SettingsInput } from "./settings/load.js";
export type { Settings } from "./settings/settings.js";
export type { PlannedThread } from "./sweep/plan.js";
export { type PlanRequest, type PlanSummary, plan } from "./sweep/plan.js";
export type { SweepReport } from "./sweep/report.js";
export { type ArchiveRequest, archive } from "./sweep/sweep.js";
