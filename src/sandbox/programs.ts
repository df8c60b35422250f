/** A server program, and what each package manager calls it. */
export interface Program {
  name: string;
  /** Executables that must lie in one folder. The first is the server. */
  executables: [string, ...string[]];
  /** The variable that names that folder, for an install that would not be found. */
  variable: string;
  /** Where packages put it outside PATH. A `*` stands for a version; the newest wins. */
  folders?: string[];
  /** It refuses to run as root, so another account must be able to execute it. */
  refusesRoot?: boolean;
  conda?: string;
  apt?: string;
  brew: string;
}

export const POSTGRES: Program = {
  name: "Postgres",
  executables: ["postgres", "initdb"],
  variable: "SANDBOX_POSTGRES_BIN",
  folders: [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
  ],
  refusesRoot: true,
  conda: "postgresql",
  apt: "postgresql",
  brew: "postgresql@17",
};
