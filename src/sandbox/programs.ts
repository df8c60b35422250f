import { POSTGRES_FILES } from "./demo-postgres.js";
import type { ServerFiles } from "./find-server.js";

/** A server program, and what each package manager calls it. */
export interface Program extends ServerFiles {
  conda?: string;
  apt?: string;
  brew: string;
}

export const POSTGRES: Program = { ...POSTGRES_FILES, conda: "postgresql", apt: "postgresql", brew: "postgresql@17" };
