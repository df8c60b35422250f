import { catalog } from "./001-catalog.js";
import { guard } from "./002-guard.js";
import { server } from "./003-server.js";
import { encrypted } from "./004-encrypted.js";
import { journalNames } from "./005-journal-names.js";
import { labels } from "./006-labels.js";
import { coldArchives } from "./007-cold-archives.js";
import { savers } from "./008-savers.js";
import { addresses } from "./009-addresses.js";
import { throttle } from "./010-throttle.js";
import { pauses } from "./011-pauses.js";
import { jobs } from "./012-jobs.js";
import { journalInStore } from "./013-journal-in-store.js";
import { packedArchives } from "./014-packed-archives.js";
import { deployment } from "./015-deployment.js";
import { continuousSince } from "./016-continuous-since.js";

/** Migration N is entry N - 1. Add to the end; never change one that has been released. */
export const MIGRATIONS: readonly string[] = [
  catalog,
  guard,
  server,
  encrypted,
  journalNames,
  labels,
  coldArchives,
  savers,
  addresses,
  throttle,
  pauses,
  jobs,
  journalInStore,
  packedArchives,
  deployment,
  continuousSince,
];
