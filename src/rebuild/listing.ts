import type { Stretch } from "../catalog/archives.js";
import { isNoteKey } from "../core/journal-keys.js";
import {
  archiveOfLabelFile,
  parseSetAsideKey,
  parseThreadKey,
  THREADS_PREFIX,
  type ThreadKey,
} from "../store/object-names.js";
import type { ListedObject, Store } from "../store/store.js";

export type NamedObject = ListedObject & ThreadKey;

export interface StorePage {
  archives: NamedObject[];
  /** The keys of forgotten marks. */
  marks: Set<string>;
  labelFiles: string[];
  /** The keys of the objects that an earlier rebuild has set aside. */
  setAside: string[];
  foreign: string[];
  stretch: Stretch;
}

/** A page's threads are locked together, and Postgres has room for a few thousand locks. */
const PAGE = 200;

/** Everything under `threads/`. A page never ends within a thread's folder. */
export async function* storePages(store: Store): AsyncGenerator<StorePage> {
  let page = pageAfter("");
  let last: NamedObject | undefined;
  for await (const object of store.list(THREADS_PREFIX)) {
    if (isNoteKey(object.key)) continue;
    const labelled = archiveOfLabelFile(object.key);
    const setAside = parseSetAsideKey(object.key)?.key;
    const name = parseThreadKey(labelled ?? setAside ?? object.key);
    if (!name) {
      if (page.foreign.push(object.key) < PAGE) continue;
      yield { ...pageAfter(""), foreign: page.foreign.splice(0), stretch: { after: "", through: "", keys: [] } };
      continue;
    }
    if (last && last.digest !== name.digest && page.archives.length + page.marks.size >= PAGE) {
      page.stretch.through = last.key;
      yield page;
      page = pageAfter(last.key);
    }
    last = { ...object, ...name };
    if (labelled) page.labelFiles.push(object.key);
    else if (setAside) page.setAside.push(setAside);
    else if (name.isMark) page.marks.add(object.key);
    else {
      page.archives.push(last);
      page.stretch.keys.push(object.key);
    }
  }
  yield page;
}

function pageAfter(after: string): StorePage {
  return {
    archives: [],
    marks: new Set(),
    labelFiles: [],
    setAside: [],
    foreign: [],
    stretch: { after, through: null, keys: [] },
  };
}
