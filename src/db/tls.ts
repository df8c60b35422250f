/**
 * The URL to give to node-postgres, so that `sslmode` means what it does to psql. On its own the driver verifies
 * the certificate in every mode, and prints a long warning that it will stop doing so.
 */
export function driverUrl(url: string): string {
  const at = url.indexOf("?");
  const query = new URLSearchParams(at < 0 ? "" : url.slice(at + 1));
  const mode = query.get("sslmode") ?? "";
  const roots = query.get("sslrootcert");
  if (roots === "system" || (mode === "verify-ca" && !roots)) {
    // A public authority signs for anyone, so it proves nothing unless the name is checked too.
    query.delete("sslrootcert");
    query.set("sslmode", "verify-full");
  } else if (["prefer", "require", "verify-ca"].includes(mode)) {
    query.set("uselibpqcompat", "true");
  } else {
    return url;
  }
  return `${url.slice(0, at)}?${query}`;
}
