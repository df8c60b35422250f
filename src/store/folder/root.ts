import { stat } from "node:fs/promises";
import { join } from "node:path";
import { UnavailableError } from "../../base/errors.js";
import type { FolderLocation } from "../location.js";
import { MARKER_KEY } from "../object-names.js";
import { nullIfMissing } from "./file-errors.js";

/**
 * When a disk is unmounted, its path leads to an empty folder, which takes every write and has nothing to erase. So once
 * the store's marker has been seen, the path must keep leading to that folder, or to another that has a marker.
 */
export class Root {
  private marked: string | undefined;

  constructor(private readonly folder: FolderLocation) {}

  /** Says that the object with this key has just been read or written. */
  async saw(key: string): Promise<void> {
    if (key === MARKER_KEY && this.marked === undefined) this.marked = await this.identity();
  }

  async requireMounted(): Promise<void> {
    if (this.marked === undefined) return;
    const identity = await this.identity();
    if (identity === this.marked) return;
    // A network share that is mounted again has another device number.
    if (await stat(join(this.folder.path, MARKER_KEY)).catch(nullIfMissing)) {
      if (identity !== undefined && identity === (await this.identity())) {
        this.marked = identity;
        return;
      }
    }
    throw new UnavailableError(`${this.folder.url} is no longer the folder that holds the store`, {
      hint: "Check that its disk is mounted.",
    });
  }

  private async identity(): Promise<string | undefined> {
    const stats = await stat(this.folder.path, { bigint: true }).catch(nullIfMissing);
    return stats ? `${stats.dev}/${stats.ino}` : undefined;
  }
}
