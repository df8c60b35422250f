import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Permission, Session } from "../../src/server/api/index.js";

export const CurrentSession = createContext<Session | undefined>(undefined);

/** `may` only chooses what to show. The server decides what is allowed. */
export function useSession(): Session & { may(permission: Permission): boolean } {
  const session = useContext(CurrentSession) as Session;
  return { ...session, may: (permission) => session.permissions.includes(permission) };
}
